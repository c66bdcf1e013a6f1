"""sample against distributions that are worked out by sorting."""

import numpy as np
import pytest
from scipy import stats

import ridgeline as rl
from harness import reference
from harness.backends import emulated
from harness.placement import Placed

pytestmark = pytest.mark.emulated


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    weights = np.exp((logits - logits.max()) / temperature)
    descending = np.sort(logits)[::-1]
    if 0 < top_k < len(logits):
        weights[logits < descending[top_k - 1]] = 0
    ordered = np.sort(weights)[::-1]
    if top_p < 1:
        weights[logits < descending[np.searchsorted(ordered.cumsum(), top_p * ordered.sum())]] = 0
    weights[weights < min_p] = 0
    return weights / weights.sum()


def sampled(backend, logits, dtype="float32", repeats=None, layout="dense", key=None, **settings):
    """With `repeats`, one row of logits is broadcast to so many."""
    array = Placed(backend, logits.shape, dtype, layout, logits).array
    if repeats:
        array = (
            array.expand(repeats, -1)
            if hasattr(array, "expand")
            else np.broadcast_to(array, (repeats, len(logits)))
        )
    for name, value in settings.items():
        if isinstance(value, np.ndarray):
            settings[name] = backend.view(
                backend.upload(value.view(np.uint8)), value.dtype.name, value.shape, (1,), 0
            )
    with backend.watch_allocations(alignment=4):
        return backend.download(rl.sample(array, rl.random.key(7) if key is None else key, **settings))


SETTINGS = [
    {},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    {"top_p": 0.5},
    {"top_k": 3},
    {"temperature": 2.0, "min_p": 0.2},
    {"top_k": 600, "top_p": 0.9, "min_p": 0.01},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize(
    ("dtype", "impl"), [("float32", "threefry"), ("bfloat16", "philox"), ("float16", "threefry")]
)
def test_distribution(backend, settings, dtype, impl):
    logits = reference.rounded(2 * np.random.default_rng(0).normal(size=1301) - 3, dtype)
    draws = 24 if emulated() else 20000
    counts = np.bincount(
        sampled(backend, logits, dtype, draws, key=rl.random.key(3, impl=impl), **settings),
        minlength=len(logits),
    )
    expected = draws * probabilities(logits, **settings)
    assert not counts[expected == 0].any()
    # Rare tokens are pooled.
    bins = np.where(expected >= 8, np.arange(len(logits)), expected.argmax())
    counts, expected = np.bincount(bins, counts), np.bincount(bins, expected)
    surprise = ((counts - expected)[expected > 0] ** 2 / expected[expected > 0]).sum()
    assert surprise < stats.chi2.isf(1e-6, (expected > 0).sum())


@pytest.mark.sanitize
@pytest.mark.parametrize("vocabulary", [1, 255, 257, 9000, pytest.param(300001, marks=pytest.mark.large)])
@pytest.mark.parametrize("layout", ["dense", "odd-pitch", "transposed"])
def test_each_row_has_its_own_settings_and_its_last_kept_token_is_exact(backend, vocabulary, layout):
    """Over a nearly flat row, a threshold that is one token too low would soon show."""
    random = np.random.default_rng(0)
    logits = reference.rounded(
        np.stack([random.permutation(vocabulary) for _ in range(8)]) * 2.0**-23 - 2.0**-14, "float32"
    )
    settings = {
        "temperature": np.float32([0, 1, 1, 1, 1, 1e-30, 1, 1]),
        "top_k": np.int64([0, 1, 2, 4, 0, 0, 0, 2**40]),
        "top_p": np.float32([1, 1, 1, 0.4, 0, 1, 1, 1.5 / vocabulary]),
        "min_p": np.float32([0, 0, 0, 0, 0, 0, 1, 0]),
    }
    ranks = set()
    for seed in range(2 if emulated() else 30):
        tokens = sampled(backend, logits, layout=layout, key=rl.random.key(seed), **settings)
        ranks |= set(enumerate((logits > logits[range(8), tokens][:, None]).sum(-1)))
    allowed = {(row, 0) for row in range(8)} | ({(2, 1), (3, 1), (7, 1)} if vocabulary > 1 else set())
    assert ranks <= allowed if emulated() else ranks == allowed


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {}, {"top_k": 2, "top_p": 0.9}, {"top_k": 400}], ids=str
)
def test_special_values(backend, settings):
    logits = np.full((5, 700), -np.inf)
    logits[1] = np.nan
    logits[2, [3, 650]] = np.nan, -1e38
    logits[3, [0, 300, 699]] = 5, np.inf, np.inf
    logits[4, [2, 699]] = -3e38, 3e38
    assert sampled(backend, logits, **settings).tolist() == [0, 0, 650, 300, 699]


def test_ties(backend):
    logits = np.zeros(600)
    logits[[599, 40, 300]] = 1
    assert sampled(backend, logits, "bfloat16", temperature=0) == 40
    for settings in ({"top_k": 2}, {"top_p": 1e-3}):
        assert set(sampled(backend, logits, "bfloat16", 30, **settings)) == {40, 300, 599}


def test_a_row_s_token_depends_on_its_number_and_not_on_the_layout_or_the_device(backend):
    logits = reference.rounded(np.random.default_rng(0).normal(size=(2, 3, 500)), "bfloat16")
    tokens = sampled(backend, logits, "bfloat16", layout="batch-inside", top_p=0.8)
    flat = rl.sample(logits.reshape(6, 500).astype(np.float32), rl.random.key(7), top_p=0.8)
    assert tokens.dtype == np.int32
    assert np.array_equal(tokens, flat.reshape(2, 3))


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_k": -2},
        {"top_k": 1.5},
        {"top_p": 1.1},
        {"min_p": -0.1},
        {"top_p": np.ones(3, np.float32)},
    ],
    ids=str,
)
def test_bad_settings(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        rl.sample(np.ones((2, 8), np.float32), rl.random.key(0), **settings)
