"""Tiny language models, and checks of the tokens that they generate."""

import copy

import torch
import transformers

import ridgeline as rl
from harness.tiny_transformers import build, language_model_config


def model_pair(kind="qwen3", device="cpu", **settings):
    """Returns a model as transformers has it, and an accelerated copy. A GPU's are in float16."""
    config = language_model_config(kind)
    config.update(settings)
    usual = build(transformers.AutoModelForCausalLM, config, "eager")
    usual = usual if device == "cpu" else usual.to(device, torch.float16)
    return usual, rl.accelerate(copy.deepcopy(usual))


def request(device="cpu", padding=(3, 0, 9), length=12, **settings):
    tokens = torch.randint(3, 96, (len(padding), length), generator=torch.Generator().manual_seed(length))
    mask = (torch.arange(length) >= torch.tensor(padding)[:, None]).long()
    defaults = {"max_new_tokens": 10, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
    return {
        "input_ids": (tokens * mask).to(device),
        "attention_mask": mask.to(device),
        **defaults,
        **settings,
    }


class _Follow(transformers.LogitsProcessor):
    """Makes transformers' loop choose given tokens, and notes how far below the best each one is."""

    def __init__(self, tokens):
        self.tokens, self.shortfalls = tokens, []

    def __call__(self, input_ids, scores):
        chosen = self.tokens[:, input_ids.shape[1], None]
        self.shortfalls.append(scores.amax(-1) - scores.gather(1, chosen)[:, 0])
        return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0)


def assert_greedy_like(usual, ours, inputs, tolerance=0.02):
    """In 16 bits a near tie may go either way, so a token need only be within `tolerance` of the best."""
    tokens = ours.generate(**inputs)
    if usual.dtype == torch.float32:
        assert torch.equal(tokens, usual.generate(**inputs))
        return
    follow = _Follow(tokens)
    assert torch.equal(tokens, usual.generate(**inputs, logits_processor=[follow]))
    assert torch.stack(follow.shortfalls).max() <= tolerance


def reasons(caplog):
    """Why transformers' own loop has run."""
    return [
        record.getMessage()
        for record in caplog.records
        if record.name == "ridgeline" and "own loop" in record.getMessage()
    ]
