"""A mixture-of-experts layer as DeepGEMM's users build it: two grouped GEMMs, and compiled PyTorch.

The PyTorch steps touch only the rows in use, never the padding, and nothing waits for the device.
"""

from typing import Any

from ridgeline import Quantized
from ridgeline._ops.schema import Array

_BLOCK = 128  # The size of a scale block, and the multiple to which DeepGEMM pads each group.
_LARGEST_FP8 = 448.0


class DeepGemmLayer:
    def __init__(
        self,
        torch: Any,
        peer: Any,
        masked: bool,
        x: Array,
        gate_up: Quantized,
        down: Quantized,
        ids: Array,
        weights: Array,
    ) -> None:
        self._torch, self._peer, self._masked = torch, peer, masked
        self._x, self._ids, self._weights = x, ids, weights
        self._experts, width, hidden = down.data.shape
        # A token chooses an expert at most once.
        rows = len(x) if masked else ids.numel() + min(self._experts, ids.numel()) * (_BLOCK - 1)
        matrices, self._rows = self._experts if masked else 1, -(-rows // _BLOCK) * _BLOCK
        self._expected_rows = -(-ids.numel() // self._experts)

        def buffers(k: int, n: int) -> tuple[Array, Array, Array]:
            """Allocates a GEMM's FP8 input, its column-major scales, and its result."""
            return (
                x.new_zeros((matrices, self._rows, k), dtype=torch.uint8),
                x.new_zeros((matrices, k // _BLOCK, self._rows), dtype=torch.float32),
                x.new_zeros((matrices, self._rows, n)),
            )

        self._first, self._second = (*buffers(width, 2 * hidden), gate_up), (*buffers(hidden, width), down)
        self._steps = [
            torch.compile(step, fullgraph=True, dynamic=False)
            for step in (self._dispatch, self._activate, self._combine)
        ]

    def __call__(self) -> Array:
        dispatch, activate, combine = self._steps
        matrix, row, groups = dispatch(self._x, self._ids, *self._first[:2])
        activate(self._multiply(groups, *self._first), matrix, row, *self._second[:2])
        return combine(self._multiply(groups, *self._second), matrix, row, self._weights)

    def _multiply(self, groups: Array, codes: Array, scales: Array, d: Array, weight: Quantized) -> Array:
        a, b = (codes.view(self._torch.float8_e4m3fn), scales.mT), (weight.data, weight.scales)
        if self._masked:
            self._peer.m_grouped_fp8_gemm_nt_masked(a, b, d, groups, self._expected_rows)
        else:
            self._peer.m_grouped_fp8_gemm_nt_contiguous((a[0][0], a[1][0]), b, d[0], groups)
        return d

    def _quantize_into(self, values: Array, matrix: Array, row: Array, codes: Array, scales: Array) -> None:
        blocks = values.float().unflatten(-1, (-1, _BLOCK))
        scale = blocks.abs().amax(-1).clamp(1e-4) / _LARGEST_FP8
        rounded = (blocks / scale[..., None]).to(self._torch.float8_e4m3fn)
        codes[matrix, row] = rounded.view(self._torch.uint8).flatten(-2)
        scales[matrix, :, row] = scale

    def _dispatch(self, x: Array, ids: Array, codes: Array, scales: Array) -> tuple[Array, Array, Array]:
        """Quantises x into its experts' rows.

        Returns each slot's matrix and row, and DeepGEMM's description of the groups.
        """
        torch = self._torch
        taken = (ids.flatten() == torch.arange(self._experts, device=ids.device)[:, None]).cumsum(1)
        matrix, row = ids, taken.gather(0, ids.flatten()[None].long()).view_as(ids) - 1
        groups = taken[:, -1].int()
        if not self._masked:
            padded = (groups + _BLOCK - 1) // _BLOCK * _BLOCK
            matrix, row = torch.zeros_like(ids), row + (padded.cumsum(0) - padded)[ids]
            groups = ids.new_full((self._rows,), -1).index_put((row,), ids)
        self._quantize_into(x[:, None], matrix, row, codes, scales)
        return matrix, row, groups

    def _activate(
        self, gate_up_result: Array, matrix: Array, row: Array, codes: Array, scales: Array
    ) -> None:
        gate, up = gate_up_result[matrix, row].float().chunk(2, -1)
        self._quantize_into(gate * gate.sigmoid() * up, matrix, row, codes, scales)

    @staticmethod
    def _combine(expert_outputs: Array, matrix: Array, row: Array, weights: Array) -> Array:
        return (expert_outputs[matrix, row].float() * weights[..., None]).sum(1).to(expert_outputs.dtype)
