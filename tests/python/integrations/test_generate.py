"""`generate` of an accelerated model, beside transformers' own."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import ridgeline as rl

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from scipy import stats  # noqa: E402

from harness.compiled import calls_in  # noqa: E402
from harness.generation import assert_greedy_like, model_pair, reasons, request  # noqa: E402
from harness.tiny_transformers import build, language_model_config  # noqa: E402
from ridgeline._integrations.transformers.generation import decoder  # noqa: E402

FAMILIES = """llama mistral qwen2 qwen3 gemma2 gemma3_text phi phi3 gpt2 gpt_neox olmo2 cohere glm4
    nemotron smollm3 qwen3_moe mixtral gpt_oss glm4_moe"""


@pytest.fixture
def our_loop(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.name == "ridgeline"]


@pytest.mark.parametrize("kind", FAMILIES.split())
def test_families(device, kind, our_loop):
    usual, ours = model_pair(kind, device)
    # A near tie among experts changes a token's logits by far more than rounding does.
    has_experts = any(name in kind for name in ("moe", "mixtral", "oss"))
    assert_greedy_like(usual, ours, request(device), 0.5 if has_experts else 0.02)


def test_a_pretrained_model_gives_the_same_text(our_loop):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chats = [
        [{"role": "user", "content": text}]
        for text in ("Name a colour.", "Why is the sky blue on a clear day?")
    ]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    expected = model.generate(**inputs, max_new_tokens=32, do_sample=False)
    assert torch.equal(rl.accelerate(model).generate(**inputs, max_new_tokens=32, do_sample=False), expected)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("qwen3", {"RMS_NORM_LINEAR": 5, "LINEAR": 4}),
        ("qwen3_moe", {"RMS_NORM_LINEAR": 3, "LINEAR": 4, "RMS_NORM": 2, "ROUTED_MOE": 2}),
    ],
)
def test_a_layer_s_calls(device, kind, expected):
    _, ours = model_pair(kind, device)
    calls = calls_in(rl.compile_report(ours.generate, **request(device, max_new_tokens=2)))
    calls.pop("MATMUL", None)  # Some releases of transformers make the rotary angles with one.
    assert {name: count for name, count in calls.items() if name.isupper()} == {
        **expected,
        "ATTENTION_DECODE": 2,
    }
    assert not {"add", "silu", "rsqrt", "topk", "neg"} & calls.keys()


def test_one_request_after_another(device, our_loop):
    usual, ours = model_pair(device=device)
    for inputs in (
        request(device, (0,), 1, max_new_tokens=1),
        request(device, repetition_penalty=1.7),
        request(device, (5, 0, 0, 2), 70, max_new_tokens=3),
        request(
            device, (0, 0, 1), 4, repetition_penalty=0.6, cache_implementation="static", disable_compile=True
        ),
        request(device, tuple(range(11)), 63),
        request(device),
    ):
        with torch.inference_mode(len(inputs["input_ids"]) == 1):
            assert_greedy_like(usual, ours, inputs)


def test_a_cache_that_grows_under_a_long_answer_to_a_chunked_prompt(device, our_loop):
    usual, ours = model_pair("gemma3_text", device)
    with mock.patch.multiple(
        decoder, _CHUNK_TOKENS=20, _FIRST_NEW_TOKENS=1, _LEAST_PAGES=1, _SHORTEST_TABLE=64
    ):
        assert_greedy_like(usual, ours, request(device, (30, 2, 49), 50, max_new_tokens=90))


def test_a_stop_at_the_last_learned_position(device, our_loop):
    _, ours = model_pair("gpt2", device)
    inputs = request(device, (0,), ours.config.n_positions, max_new_tokens=1)
    expected = ours.generate(**inputs)
    with mock.patch.object(decoder.Decoder, "_run_and_record", side_effect=AssertionError):
        found = ours.generate(**inputs | {"max_new_tokens": 9, "eos_token_id": expected[0, -1].item()})
    assert torch.equal(found, expected)


def test_a_new_length_is_neither_traced_nor_recorded(device):
    _, ours = model_pair(device=device)
    ours.generate(**request(device))
    with (
        mock.patch.object(decoder, "Step") as trace,
        mock.patch.object(decoder.Decoder, "_run_and_record") as record,
    ):
        ours.generate(**request(device, (0, 7, 1, 2), 31, max_new_tokens=40, do_sample=True, top_p=0.5))
    assert not trace.called
    assert not record.called


class Recorder:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens.tolist())

    def end(self):
        self.events.append("end")


@pytest.mark.parametrize(
    "settings",
    [{}, {"min_new_tokens": 5}, {"min_length": 15}, {"num_beams": 1, "no_repeat_ngram_size": 2}],
    ids=str,
)
def test_stop_tokens_and_streamers(device, settings):
    usual, ours = model_pair(device=device)
    free = usual.generate(**request(device))[:, 12:]
    inputs = request(
        device, eos_token_id=[int(free[0, 0]), int(free[1, 3]), int(free[2, 6])], pad_token_id=1, **settings
    )
    streamers = Recorder(), Recorder()
    expected, got = (
        model.generate(**inputs, streamer=streamer)
        for model, streamer in zip((usual, ours), streamers, strict=True)
    )
    assert torch.equal(got, expected)
    assert streamers[0].events == streamers[1].events
    assert settings or got.shape[1] < 22


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 0},
        {"temperature": 0.3, "top_k": 12, "top_p": 0.8, "repetition_penalty": 1.5},
        {"min_p": 0.4, "top_k": 0},
    ],
    ids=str,
)
def test_sampled_tokens_have_transformers_distribution(device, settings, our_loop):
    """Each token's place in its own distribution, made continuous, is uniform and independent of the last."""
    usual, ours = model_pair(device=device)
    inputs = request(device, (2,), do_sample=True, num_return_sequences=200, max_new_tokens=8, **settings)
    torch.manual_seed(0)
    tokens = ours.generate(**inputs)
    torch.manual_seed(0)
    assert torch.equal(tokens, ours.generate(**inputs))
    assert not torch.equal(tokens, ours.generate(**inputs))

    places = []
    for length in range(12, 20):
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, length - 12), value=1).expand(200, -1)
        given = inputs | {
            "input_ids": tokens[:, :length],
            "attention_mask": mask,
            "num_return_sequences": 1,
            "max_new_tokens": 1,
        }
        chances = (
            usual.generate(**given, output_scores=True, return_dict_in_generate=True).scores[0].softmax(-1)
        )
        own, through = (
            each.gather(1, tokens[:, length, None])[:, 0].cpu() for each in (chances, chances.cumsum(-1))
        )
        assert (own == 0).sum() <= (0 if device == "cpu" else 4)
        places.append(through - own * torch.rand(200))
    places = torch.stack(places).numpy()
    assert stats.kstest(places.ravel(), "uniform").pvalue > 1e-4
    assert stats.pearsonr(places[1:].ravel(), places[:-1].ravel()).pvalue > 1e-4


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"num_beams": 3}, "beam search"),
        ({"no_repeat_ngram_size": 2}, "NoRepeatNGram"),
        ({"logits_processor": [transformers.TopKLogitsWarper(3, min_tokens_to_keep=2)]}, "TopK"),
        ({"max_time": 100.0}, "MaxTime"),
        ({"use_cache": False}, "kind of cache"),
        ({"return_dict_in_generate": True, "output_attentions": True}, "more than the tokens"),
        ({"attention_mask": torch.tensor([[1] * 11 + [0]] * 3)}, "padded on the left"),
        ({"position_ids": torch.arange(5, 17).expand(3, -1)}, "positions"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_other_settings_take_transformers_loop(settings, reason, caplog):
    usual, ours = model_pair()
    got, expected = (model.generate(**request() | settings) for model in (ours, usual))
    assert torch.equal(getattr(got, "sequences", got), getattr(expected, "sequences", expected))
    assert [reason in message for message in reasons(caplog)] == [True]
    assert reason in rl.compile_report(ours.generate, **request() | settings).not_replayed[0]


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("deepseek_v3", "that it caches"),
        ("mamba", "positions"),
        ("lfm2_moe", "a state other"),
        ("moshi", "drops keys"),
        ("opt", "cannot be traced"),
    ],
)
def test_other_models_take_transformers_loop(kind, reason, caplog):
    assert_greedy_like(*model_pair(kind), request())
    assert [reason in message for message in reasons(caplog)] == [True]


def write_through_data(model):
    model.model.layers[0].self_attn.k_proj.weight.data.neg_()


def load_weights(model):
    model.load_state_dict({name: tensor.flip(0) for name, tensor in model.state_dict().items()})


def replace_parameter(model):
    layer = model.model.layers[1].mlp.up_proj
    layer.weight = torch.nn.Parameter(-3 * layer.weight)


def change_number(model):
    model.model.layers[0].self_attn.scaling *= -8


def replace_module(model):
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh().eval()


def add_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _module, _inputs, result: -9 * result)


def change_configuration(model):
    model.config.num_hidden_layers = 1


@pytest.mark.parametrize(
    "change",
    [
        write_through_data,
        load_weights,
        replace_parameter,
        change_number,
        replace_module,
        add_hook,
        change_configuration,
    ],
)
def test_nothing_is_stale(device, change):
    usual, ours = model_pair("llama", device)
    before = ours.generate(**request(device))
    for model in (usual, ours):
        change(model)
    assert_greedy_like(usual, ours, request(device))
    assert not torch.equal(ours.generate(**request(device)), before)


def test_weights_are_held_once_and_can_be_saved(device, tmp_path):
    usual, ours = model_pair("qwen2", device)
    for padding in ((0,), (0, 1, 2)):
        ours.generate(**request(device, padding))
    storages = {
        each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in ours.parameters()
    }
    assert sum(storages.values()) == sum(each.nbytes for each in usual.parameters())
    for step in (rows.step for rows in ours.generate.server.decoder._rows.values()):
        assert all(each.untyped_storage().data_ptr() in storages for each in step._weights if each.ndim == 2)
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), usual.state_dict(), rtol=0, atol=0, check_device=False)


def test_a_copy_is_its_own_and_a_deleted_model_is_freed(device):
    usual, ours = model_pair(device=device)
    ours.generate(**request(device))
    copied, weight = copy.deepcopy(ours), weakref.ref(ours.lm_head.weight)
    del ours
    gc.collect()
    assert weight() is None
    assert_greedy_like(usual, copied, request(device))


def test_a_request_that_fails_and_requests_from_several_threads(device):
    usual, ours = model_pair(device=device)
    failing = mock.Mock(**{"put.side_effect": [None, None, KeyboardInterrupt]})
    with pytest.raises(KeyboardInterrupt):
        ours.generate(**request(device), streamer=failing)
    with ThreadPoolExecutor(3) as executor:
        list(
            executor.map(
                lambda length: assert_greedy_like(usual, ours, request(device, length=length)), range(12, 18)
            )
        )


def test_a_model_inside_a_wrapper_and_one_with_a_generate_of_its_own(our_loop):
    usual, _ = model_pair()
    inner = rl.accelerate(torch.nn.ModuleList([copy.deepcopy(usual)]))[0]
    assert "ATTENTION_DECODE" in calls_in(rl.compile_report(inner.generate, **request()))
    usual.generate = own = mock.Mock()
    assert rl.accelerate(usual).generate is own


def test_a_token_outside_the_vocabulary_raises():
    with pytest.raises(IndexError):
        model_pair()[1].generate(torch.tensor([[5, 128]]), max_new_tokens=2)


@pytest.mark.slow
def test_every_architecture_gives_its_own_tokens(caplog):
    kinds = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    compared = 0
    for kind in kinds:
        try:
            model = build(transformers.AutoModelForCausalLM, language_model_config(kind), "eager")
            expected = model.generate(**request())
        except Exception:
            continue
        assert torch.equal(rl.accelerate(model).generate(**request()), expected), kind
        compared += 1
    assert compared - len(reasons(caplog)) >= 70
