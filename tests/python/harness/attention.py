"""Attention as data, its float64 result, and running it."""

import itertools
import zlib
from dataclasses import dataclass, field, fields

import ml_dtypes
import numpy as np

import ridgeline as rl
from harness import reference
from harness.placement import Placed
from ridgeline import _native
from ridgeline._frameworks.ndarray import NUMPY_DTYPES
from ridgeline._ops.attention import _with_scales_by_head, attention_attributes
from ridgeline._ops.options import forced_kernel, state
from ridgeline._ops.schema import INDEX_OF
from ridgeline._quantized import map_arrays

FP8 = "float8_e4m3fn"
OUTSIDE = (2, 3)  # Rows of NaN before the first packed sequence, and after the last.

# Each says whether a query of a sequence sees a key.
PATTERNS = {
    "causal": lambda sequence, query, key, keys: key <= query + keys // 5,
    "padded left": lambda sequence, query, key, keys: (key >= (sequence + 1) * keys // 3) & (key <= query),
    "mostly empty": lambda sequence, query, key, keys: key < 70 * sequence + 3 + query,
    "sinks and window": lambda sequence, query, key, keys: (key < 4) | (abs(key - keys + 90 + query) < 70),
    "blocks": lambda sequence, query, key, keys: (key // 192 + query // 128 + sequence) % 3 == 0,
    "clear and mixed": lambda sequence, query, key, keys: (key // 200 % 2 == 0) | ((key + query) % 3 == 0),
    "nothing": lambda sequence, query, key, keys: key < 0,
}


@dataclass(frozen=True)
class Case:
    """`form` is "dense", "varlen", "paged" or "paged varlen"."""

    queries: tuple  # The number of queries in each sequence.
    keys: tuple
    size: int = 64
    form: str = "dense"
    value_size: int | None = None
    heads: int = 2
    kv_heads: int | None = None
    dtype: str = "bfloat16"
    is_causal: bool = False
    scale: float | None = None
    window: tuple | None = None
    softcap: float | None = None
    sinks: bool = False
    mask: str | None = None  # The mask's dtype, if there is a mask.
    mask_broadcasts: tuple = ()  # Those of the mask's four axes along which it is broadcast.
    pattern: str = "random"  # Which keys the mask hides: one of PATTERNS.
    hides_with_least: bool = False  # The mask hides a key with the least finite number, as transformers does.
    # Which operands are in FP8, each with its kind of scales: "one", "head" or "row".
    fp8: dict = field(default_factory=dict)
    latent: bool = False  # V is a view of K's first columns.
    page_size: int = 16
    index_dtype: str = "int32"
    spread: float = 2.0  # The standard deviation of the scores.
    layouts: dict = field(default_factory=dict)

    def __str__(self):
        values = ((f.name, getattr(self, f.name), f.default) for f in fields(self))
        return ",".join(
            f"{name}={value}" for name, value, default in values if value not in (default, {})
        ).replace(" ", "")


def dense(queries, keys, size=64, batch=2, **settings):
    return Case((queries,) * batch, (keys,) * batch, size, **settings)


def attend(case, q, k, v, added, sinks, weight_error, score_error):
    """Computes one sequence, on [heads, length, head_dim]. Returns the result and the log-sum-exp."""
    k, v = (np.repeat(array, len(q) // len(k), 0) for array in (k, v))
    logits = reference.matmul(q, k.swapaxes(1, 2), case.size**-0.5 if case.scale is None else case.scale)
    scores = logits.value
    error = logits.error + score_error * abs(case.scale or case.size**-0.5) * (
        np.abs(q) @ np.abs(k).swapaxes(1, 2)
    )
    if case.softcap:
        scores = case.softcap * np.tanh(scores / case.softcap)
        error = error + 4 * reference.FP32_ULP * case.softcap
    queries, keys = scores.shape[1:]
    ahead = np.arange(keys) - np.arange(queries)[:, None] - (0 if case.form == "dense" else keys - queries)
    left, right = (np.inf if side is None else side for side in case.window or (None, None))
    scores = np.where((ahead >= -left) & (ahead <= (0 if case.is_causal else right)), scores + added, -np.inf)
    seen = scores > -np.inf
    # A score that the least finite number hides has no weight, and so no error.
    error = (
        np.where(seen & (added > -6e4), error + 2 * reference.FP32_ULP * np.abs(scores), 0).max(2, initial=0)
        + 2e-5
    )

    sink = np.broadcast_to(sinks[:, None, None], (len(q), queries, 1))
    # The largest score is taken out first, since it may be so large that it would absorb the logarithm.
    scores = np.concatenate([scores, sink], 2)
    most = np.nan_to_num(scores.max(2, keepdims=True), neginf=0)
    rest = np.logaddexp.reduce(scores - most, 2)
    log_sum_exp = most[..., 0] + rest
    weights = np.exp((scores - most)[..., :-1] - np.where(seen, rest[..., None], 0))
    # A float16 weight below 2^-14 of the largest is subnormal.
    dropped = 2.0**-25 * weights.max(2, initial=0, keepdims=True) if case.dtype == "float16" else 0
    bound = (weights * (np.expm1(2 * error)[..., None] + weight_error) + seen * dropped) @ np.abs(v)
    return reference.Bounded(weights @ v, bound), reference.Bounded(log_sum_exp, error)


class Trial:
    def __init__(self, backend, case):
        self.backend = backend
        self.case = case
        self._random = np.random.default_rng(zlib.crc32(str(case).encode()))
        self.inputs = {}
        kv_heads = case.kv_heads or case.heads
        q = self._sequences(case.heads, case.queries, case.size, case.spread)
        k = self._sequences(kv_heads, case.keys, case.size)
        v = self._sequences(kv_heads, case.keys, case.value_size or case.size)
        if case.latent:
            v = [sequence[..., : case.value_size] for sequence in k]
        self._scales = {}
        q, k, v = (self._rounded_to_fp8(name, values) for name, values in (("q", q), ("k", k), ("v", v)))
        sinks = np.full(case.heads, -np.inf)
        if case.sinks:
            sinks = self._place("sinks", self._normal(case.heads, 3), case.dtype)
        # The tensor cores take the softmax weights rounded to the operands' dtype.
        weight_error = float(ml_dtypes.finfo(NUMPY_DTYPES[case.dtype]).eps) / 2 if backend.on_gpu else 0
        # Outside a paged cache, an operand in FP8 may be dequantised to the result's dtype.
        copied = set(case.fp8) & set("q" if "paged" in case.form else "qkv")
        rounding = float(ml_dtypes.finfo(NUMPY_DTYPES[case.dtype]).eps) / 2
        errors = weight_error + rounding * ("v" in copied), rounding * len(copied - {"v"})
        if {"q", "k"} <= copied:
            errors = errors[0], max(errors[1], reference.LOW_PRECISION_ERROR)
        results = [
            attend(case, *arrays, sinks, *errors) for arrays in zip(q, k, v, self._masks(), strict=True)
        ]

        self._place_operand("q", q, lambda sequences: self._join(sequences, np.nan))
        if "varlen" in case.form:
            self._place_starts("cu_seqlens_q", case.queries)
        self._place_keys(k, v)
        outs, log_sum_exps = zip(*results, strict=True)
        self.expected = reference.Bounded(
            self._join([out.value for out in outs], 0), self._join([out.error for out in outs], 0)
        )
        self.log_sum_exp = reference.Bounded(
            self._join([total.value for total in log_sum_exps], sinks),
            self._join([total.error for total in log_sum_exps], 0),
        )
        self.out = Placed(backend, self.expected.value.shape, case.dtype, case.layouts.get("out", "dense"))

    def _normal(self, shape, spread=1.0):
        return reference.rounded(spread * self._random.normal(size=shape), self.case.dtype)

    def _sequences(self, heads, lengths, size, spread=1.0):
        return [self._normal((heads, length, size), spread) for length in lengths]

    def _place(self, name, values, dtype):
        layout = self.case.layouts.get(name, "dense")
        self.inputs[name] = Placed(self.backend, np.shape(values), dtype, layout, values)
        return values

    def _rounded_to_fp8(self, name, sequences):
        """Returns real values, and keeps the scale of each row. The scales differ in size and in sign."""
        if name not in self.case.fp8:
            return sequences
        kind, heads = self.case.fp8[name], len(sequences[0])

        def sample(*shape):
            return reference.rounded(self._random.choice([-0.03, 0.02, 0.05, 0.11], shape), "float32")

        shared = sample(heads if kind == "head" else 1, 1, 1)
        self._scales[name] = (
            [
                sample(*values.shape[:2], 1)
                if kind == "row"
                else np.broadcast_to(shared, (*values.shape[:2], 1))
                for values in sequences
            ],
            shared,
        )
        return [
            reference.rounded(np.clip(values / scales, -448, 448), FP8) * scales
            for values, scales in zip(sequences, self._scales[name][0], strict=True)
        ]

    def _place_operand(self, name, sequences, join):
        if name not in self._scales:
            self._place(name, join(sequences), self.case.dtype)
            return
        by_row, shared = self._scales[name]
        codes = (
            reference.rounded(join(sequences) / join(by_row), FP8).astype(NUMPY_DTYPES[FP8]).view(np.uint8)
        )
        self._place(name, codes, "uint8")
        is_cache = "paged" in self.case.form and name != "q"
        if self.case.fp8[name] == "row":
            self._place(f"{name} scales", join(by_row), "float32")
        elif is_cache or "varlen" in self.case.form:
            self._place(f"{name} scales", shared[:, 0, 0], "float32")
        else:
            self._place(f"{name} scales", shared[None], "float32")

    def _arrays(self):
        arrays = {name: placed.array for name, placed in self.inputs.items()}
        for name, kind in self.case.fp8.items():
            by_row = kind == "row" or (kind == "head" and arrays[name].ndim == 3)
            scales = arrays.pop(f"{name} scales")
            arrays[name] = rl.Quantized(arrays[name], scales, "fp8_e4m3", (1 if by_row else -1, -1))
        if self.case.latent:
            arrays["v"] = arrays["k"][..., : self.case.value_size]
        return arrays

    def _place_starts(self, name, lengths):
        self._place(name, list(itertools.accumulate(lengths, initial=OUTSIDE[0])), self.case.index_dtype)

    def _join(self, sequences, outside):
        if "varlen" not in self.case.form:
            return np.stack(sequences)
        rows = np.concatenate([sequence.swapaxes(0, 1) for sequence in sequences])
        before, after = (np.full((count, *rows.shape[1:]), outside) for count in OUTSIDE)
        return np.concatenate([before, rows, after])

    def _masks(self):
        """Returns what is added to each sequence's scores. The first row of a random mask hides every key."""
        case = self.case
        if case.mask is None:
            return [0] * len(case.queries)
        whole = (len(case.queries), case.heads, case.queries[0], case.keys[0])
        shape = [1 if axis in case.mask_broadcasts else size for axis, size in enumerate(whole)]
        if case.pattern == "random":
            sees = self._random.random(shape) < 0.7
            sees[0, 0, 0] = 2 in case.mask_broadcasts
            added = np.where(sees, 0 if case.mask == "bool" else self._normal(shape), -np.inf)
        else:
            sequence, _, query, key = np.indices(shape)
            sees = PATTERNS[case.pattern](sequence, query, key, whole[3])
            least = float(ml_dtypes.finfo(NUMPY_DTYPES[case.mask]).min) if case.hides_with_least else -np.inf
            added = np.where(sees, 0, least)
        self._place("attn_mask", sees if case.mask == "bool" else added, case.mask)
        return np.broadcast_to(added, whole)

    def _place_keys(self, k, v):
        case = self.case
        if "paged" not in case.form:
            for name, sequences in (("k", k), ("v", v)):
                self._place_operand(name, sequences, lambda sequences: self._join(sequences, np.nan))
            if case.form == "varlen":
                self._place_starts("cu_seqlens_k", case.keys)
            return
        # Pages come in a random order. Unused cache slots hold NaN, and unused table entries are invalid
        # pages.
        counts = [-(-length // case.page_size) for length in case.keys]
        pages = self._random.permutation(sum(counts) + 2)
        table = np.full((len(counts), max(counts) + 1), -7)
        table[np.arange(table.shape[1]) < np.array(counts)[:, None]] = pages[2:]

        def paged(sequences):
            heads, _, size = sequences[0].shape
            cache = np.full((len(pages), case.page_size, heads, size), np.nan)
            for row, sequence in zip(table, sequences, strict=True):
                entries, places = np.divmod(np.arange(sequence.shape[1]), case.page_size)
                cache[row[entries], places] = sequence.swapaxes(0, 1)
            return cache

        self._place_operand("k", k, paged)
        self._place_operand("v", v, paged)
        self._place("page_table", table, case.index_dtype)
        self._place("kv_lengths", case.keys, case.index_dtype)

    @property
    def _operation(self):
        return "attention" if self.case.form == "dense" else f"attention_{self.case.form.split()[0]}"

    @property
    def _settings(self):
        return {name: getattr(self.case, name) for name in ("is_causal", "scale", "window", "softcap")}

    def call(self, **more):
        arrays = self._arrays()
        positional = [arrays.pop(name) for name in "qkv"]
        return getattr(rl, self._operation)(*positional, **arrays, **self._settings, **more)

    def kernels(self):
        """Every kernel that can run this under the current options, the planned one first."""
        own = {
            "attention": ["attn_mask"],
            "attention_varlen": ["cu_seqlens_q", "cu_seqlens_k"],
            "attention_paged": ["cu_seqlens_q", "page_table", "kv_lengths"],
        }[self._operation]
        arrays = self._arrays()
        if "paged" in self.case.form:
            arrays.update({name: _with_scales_by_head(arrays[name]) for name in "kv"})
        inputs = tuple(
            map_arrays(self.backend.export, arrays.get(name)) for name in ("q", "k", "v", "sinks", *own)
        )
        operation, out = INDEX_OF[self._operation], self.backend.export(self.out.array)
        attributes = attention_attributes(operation, **self._settings)
        return [name for name, _ in _native.kernels(operation, inputs, out, attributes, state.values)]

    def run(self, kernel=""):
        """Calls the operation on a freshly poisoned output, and judges it. Returns the result."""
        self.out.reset()
        # The log-sum-exp is allocated too, and holds floats.
        with forced_kernel(kernel), self.backend.watch_allocations(alignment=4):
            out, log_sum_exp = self.call(out=self.out.array, return_lse=True)
        assert out is self.out.array
        got = self.out.values_after_writing(self.out.download())
        log_sum_exp = self.backend.download(log_sum_exp).astype(np.float64)
        unseen = self.log_sum_exp.value == -np.inf
        try:
            reference.assert_matches(got, self.expected, self.case.dtype)
            assert (log_sum_exp[unseen] == -np.inf).all()
            finite = reference.Bounded(self.log_sum_exp.value[~unseen], self.log_sum_exp.error[~unseen])
            reference.assert_matches(log_sum_exp[~unseen], finite, "float32")
        except AssertionError as error:
            raise AssertionError(f"{self.case} with kernel '{kernel}': {error}") from None
        for placed in self.inputs.values():
            placed.assert_unchanged()
        return got
