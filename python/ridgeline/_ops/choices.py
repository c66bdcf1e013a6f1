"""The choices that a language model makes from logits: a token's experts, and the next token."""

from numbers import Real
from typing import Any, Literal

from ridgeline._frameworks.arrays import checked_framework
from ridgeline._keys import words_and_impl
from ridgeline._ops.dispatch import call
from ridgeline._ops.sampling import key_beside
from ridgeline._ops.schema import INDEX_OF, Array

__all__ = ["route", "sample"]

_ROUTE, _SAMPLE = INDEX_OF["route"], INDEX_OF["sample"]


def route(
    logits: Array,
    top_k: int,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    renormalize: bool = True,
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Array, Array]:
    """Chooses each token's best experts. Among equals, the first wins, and a NaN counts as -inf.

    Args:
        logits: `[tokens, experts]`, with at most 4096 experts.
        scoring: what turns the logits into scores.
        renormalize: divides the chosen scores by their sum.
        bias: `[experts]`. It is added to the scores for the choice, but not for the weights.
        groups, top_groups: only the best `top_groups` of so many equal groups of experts are chosen from. A
            group counts by its best expert, or with a bias by the sum of its best two.
        scale: multiplies the weights.

    Returns:
        int32 ids and float32 weights, each `[tokens, top_k]` with the best first, as `moe` takes them.
    """
    ids, weights = call(
        _ROUTE, (logits, bias), None, (top_k, scoring, renormalize, groups, top_groups, scale)
    )
    return ids, weights


def sample(
    logits: Array,
    key: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    out: Array | None = None,
) -> Array:
    """Draws a token from each row, after applying the settings in the order in which they are listed.

    Each setting is a number, or an array with a value for each row. Tokens with equal logits are kept or cut
    together. A NaN counts as -inf. A row whose highest logit is infinite gives the first token that has it.

    Args:
        logits: `[..., vocabulary]`.
        key: a key of `ridgeline.random`. The same key gives the same tokens, so use a new one at each step.
        temperature: divides the logits. 0 takes the first of the highest.
        top_k: keeps so many of the likeliest tokens, or all if it is 0 or -1.
        top_p: keeps the fewest of the likeliest whose probabilities add up to this.
        min_p: keeps those that are at least this share as likely as the likeliest.

    Returns:
        int32 `[...]`.
    """
    data, impl = words_and_impl("sample", key)
    key_array, words = key_beside(data, logits, checked_framework("sample", "logits", logits))
    settings = (temperature, top_k, top_p, min_p)
    arrays = [None if isinstance(each, int | float | Real) else each for each in settings]
    numbers = [each if array is None else 1 for each, array in zip(settings, arrays, strict=True)]
    return call(_SAMPLE, (logits, key_array, *arrays), out, (impl, words, *numbers))
