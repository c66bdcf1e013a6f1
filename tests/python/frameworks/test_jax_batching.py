"""`vmap` gives each sample's own result, and makes one call where the operation has an axis for the batch."""

import itertools

import numpy as np
import pytest

import ridgeline as rl
from harness.calls import CALLS, IDS, assert_close, operands_of

jax = pytest.importorskip("jax")

pytestmark = pytest.mark.usefixtures("jax_device")


def with_residual(function, **settings):
    return lambda *arrays: function(*arrays[:-1], residual=arrays[-1], **settings)


# Each has the function, its operands' shapes, and the operands that one call can have a batch of.
CASES = {
    "linear": (with_residual(rl.linear), [(3, 8), (3, 8), (3,)], {0, 2}),
    "linear of a vector": (rl.linear, [(8,), (4, 8)], {0}),
    "linear by a vector": (with_residual(rl.linear), [(3, 8), (8,), (3,)], set()),
    "matmul": (rl.matmul, [(3, 8), (2, 8, 3)], {0, 1}),
    "addmm": (rl.addmm, [(3,), (3, 8), (8, 3)], {1, 2}),
    "vector by matrix": (rl.matmul, [(3,), (3, 3)], {0}),
    "matrix by vector": (rl.matmul, [(3, 3), (3,)], {1}),
    "attention": (
        lambda *arrays: rl.attention(*arrays, return_lse=True),
        [(2, 3, 8), (1, 3, 8), (1, 3, 8), (3, 3)],
        {0, 1, 2, 3},
    ),
    "layer_norm": (rl.layer_norm, [(3, 3, 8), (3, 1, 8), (8,)], {0, 1, 2}),
    "rms_norm": (with_residual(rl.rms_norm), [(3, 8), (8,), (3, 8)], {0, 1, 2}),
    "rope": (rl.rope, [(3, 3, 8), (3, 4), (3, 4)], {0, 1, 2}),
    "conv2d": (with_residual(rl.conv2d), [(2, 3, 4, 4), (3, 3, 2, 2), (3, 1, 1)], {0, 2}),
    "group_norm": (lambda x: rl.group_norm(x, 2), [(3, 4, 5)], {0}),
    "route": (lambda logits: rl.route(logits, 2), [(3, 8)], {0}),
    "moe": (
        lambda x, up, down, weights: rl.moe(x, up, down, IDS, weights),
        [(6, 8), (2, 8, 8), (2, 8, 4), (6, 2)],
        {0, 3},
    ),
    "sum": (lambda x: (rl.sum(x), rl.sum(x, 0), rl.sum(x, -1)), [(3, 3)], {0}),
    "one scale for all rows": (
        lambda x, w: rl.linear(x, w, quantize_input="nvfp4"),
        [(3, 32), (4, 32)],
        set(),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_every_choice_of_batched_operands(name):
    function, shapes, joinable = CASES[name]
    random = np.random.default_rng(0)
    stacks = [random.normal(size=(3, *shape)).astype(np.float32) for shape in shapes]
    for axes in itertools.product((0, None), repeat=len(shapes)):
        if not (batched := {index for index, axis in enumerate(axes) if axis == 0}):
            continue
        operands = [stack if axis == 0 else stack[0] for stack, axis in zip(stacks, axes, strict=True)]
        mapped = jax.jit(jax.vmap(function, axes))
        samples = [
            function(*(stack[i if axis == 0 else 0] for stack, axis in zip(stacks, axes, strict=True)))
            for i in range(3)
        ]
        jax.tree.map(
            lambda got, *expected: assert_close(got, np.stack(expected)), mapped(*operands), *samples
        )
        if batched <= joinable:
            assert "while" not in mapped.lower(*operands).as_text()


def test_nested_batches_and_their_gradients_are_one_call_each():
    x, weight = (
        np.arange(count, dtype=np.float32).reshape(shape) for count, shape in ((48, (2, 3, 8)), (32, (4, 8)))
    )
    gradient = jax.jit(jax.grad(lambda x: jax.vmap(jax.vmap(lambda row: rl.linear(row, weight)))(x).sum()))
    assert_close(gradient(x), np.broadcast_to(weight.sum(0), x.shape))
    assert "while" not in gradient.lower(x).as_text()


def test_a_quantised_weight_is_shared_by_the_batch():
    x, weight = operands_of("quantised linear")
    quantized = rl.quantize(jax.numpy.asarray(weight), "mxfp4")
    mapped = jax.jit(jax.vmap(lambda row: rl.linear(row, quantized)))
    assert_close(mapped(x), CALLS["quantised linear"][0](x, weight))
    assert "while" not in mapped.lower(x).as_text()
