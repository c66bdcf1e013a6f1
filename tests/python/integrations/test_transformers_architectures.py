"""Every causal language model of the installed transformers gives eager attention's logits, or is refused."""

from collections import Counter

import pytest

import ridgeline

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from harness.tiny_transformers import build, language_model_calls, language_model_config  # noqa: E402

pytestmark = pytest.mark.slow

KINDS = list(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def eager_logits(model, calls):
    """Leaves out the calls that the architecture itself does not support."""
    results = {}
    for name, call in calls.items():
        try:
            torch.manual_seed(0)
            results[name] = call(model)
        except Exception:
            continue
    # An architecture whose eager attention loses causality without an attention_mask is no reference there.
    if {"no mask", "no padding"} <= results.keys() and not results["no mask"].allclose(
        results["no padding"], atol=1e-4
    ):
        results["no mask"] = results["no padding"]
        results.pop("packed", None)
    return results


def compare(kind, device, calls):
    """The names of the calls that gave eager attention's logits. Raises if any other result is returned."""
    try:
        config = language_model_config(kind)
        eager = build(transformers.AutoModelForCausalLM, config, "eager")
    except Exception:
        return []
    expected = eager_logits(eager, language_model_calls("cpu"))
    if device != "cpu":
        # A call that the architecture does not support may fail an assertion that ends all use of the GPU.
        expected = eager_logits(eager.to(device), {name: calls[name] for name in expected})
    model = build(transformers.AutoModelForCausalLM, config, "ridgeline").to(device)
    for name, logits in expected.items():
        torch.manual_seed(0)
        got = calls[name](model)
        torch.testing.assert_close(
            got, logits, atol=1e-4, rtol=1e-4, msg=lambda text, name=name: f"{name}: {text}"
        )
    return list(expected)


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_causal_language_models_match_eager_attention_or_are_refused(device, monkeypatch):
    masks = []
    monkeypatch.setattr(
        "ridgeline._integrations.transformers.attention.attention",
        lambda *arrays, **settings: masks.append(arrays[3]) or ridgeline.attention(*arrays, **settings),
    )
    # TF32 convolutions would magnify the last bits of attention's result.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    calls = language_model_calls(device)
    outcomes = {name: [] for name in ("on ridgeline", "own layers", "refused", "not built", "wrong")}
    coverage = Counter()
    for kind in KINDS:
        masks.clear()
        try:
            matched = compare(kind, device, calls)
        except Exception as error:
            refused = isinstance(error, ValueError) and str(error).startswith("ridgeline cannot run")
            outcomes["refused" if refused else "wrong"].append(f"{kind}: {error!r}")
            continue
        outcomes["on ridgeline" if masks else "own layers" if matched else "not built"].append(kind)
        if masks:
            coverage.update(matched)
            coverage["causal mask omitted"] += any(mask is None for mask in masks)

    for outcome, kinds in outcomes.items():
        print(f"{outcome} ({len(kinds)}): {', '.join(kinds)}")
    print(coverage)
    assert not outcomes["wrong"]
    assert len(outcomes["on ridgeline"]) >= 125
    assert len(outcomes["on ridgeline"]) + len(outcomes["own layers"]) >= 0.9 * len(KINDS)
    assert min(coverage[name] for name in calls) >= 120
    assert coverage["causal mask omitted"] >= 100
