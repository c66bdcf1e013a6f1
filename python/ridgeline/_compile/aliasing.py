"""Finds the calls in which an input that the graph writes overlaps another.

A functional graph assumes that none does, and Dynamo has no guard for it.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from ridgeline._compile.nodes import is_static


def span(tensor: Any) -> int:
    """Returns the number of elements from the tensor's first to just past its last in memory."""
    if tensor.numel() == 0:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


class OverlapCheck:
    def __init__(self, traced: Sequence[Any], written: Collection[int]) -> None:
        """`traced` has the graph's fake inputs. Dynamo's guards keep their static sizes and strides fixed."""
        self._tensors = [
            index
            for index, value in enumerate(traced)
            if type(value) is torch._subclasses.FakeTensor
            and value.layout == torch.strided
            and not value.is_nested
        ]
        tensors = [traced[index] for index in self._tensors]
        self._varying = [
            place for place, each in enumerate(tensors) if not is_static((*each.shape, *each.stride()))
        ]
        self._bytes = np.array(
            [
                0 if place in self._varying else int(span(each)) * each.itemsize
                for place, each in enumerate(tensors)
            ],
            np.int64,
        )
        self._written = np.array([index in written for index in self._tensors], bool)

    def __call__(self, inputs: Sequence[Any]) -> bool:
        sizes = self._bytes.copy()
        for place in self._varying:
            tensor = inputs[self._tensors[place]]
            sizes[place] = span(tensor) * tensor.itemsize
        starts = np.array([inputs[index].data_ptr() for index in self._tensors], np.int64)
        order = starts.argsort()
        order = order[sizes[order] > 0]
        starts, ends, written = starts[order], (starts + sizes)[order], self._written[order]
        begins_inside = starts[1:] < np.maximum.accumulate(ends)[:-1]
        runs_into_next = ends[:-1] > starts[1:]
        return bool(((begins_inside & written[1:]) | (runs_into_next & written[:-1])).any())
