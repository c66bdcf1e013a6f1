import math

import numpy as np
import pytest

import ridgeline as rl
from harness import reference
from harness.placement import LAYOUTS, Placed
from ridgeline._ops.schema import DTYPES

pytestmark = [pytest.mark.emulated, pytest.mark.also_webgpu]


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (9,), (33, 65), (3, 2, 5, 7), (2, 300_001)], ids=str)
def test_fills_the_array_and_nothing_else(backend, dtype, layout, shape):
    out = Placed(backend, shape, dtype, layout)
    assert rl.fill(out.array, -1.3) is out.array
    assert np.array_equal(
        out.values_after_writing(out.download()), np.full(shape, reference.rounded(-1.3, dtype))
    )


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [0, -0.0, True, 7, 1e-7, 65519.0, 65520.0, 1e300, -math.inf, math.nan])
def test_special_values(backend, dtype, value):
    out = Placed(backend, (5,), dtype, values=1)
    rl.fill(out.array, value)
    got = out.values_after_writing(out.download())
    np.testing.assert_array_equal(got, np.full(5, reference.rounded(value, dtype)))
    assert (np.signbit(got) == (math.copysign(1, value) < 0)).all()


def test_under_a_limit_on_sms_and_threads(backend):
    out = Placed(backend, (1_000_003,), "float16", "offset")
    with rl.options(num_sms=3, num_threads=3):
        rl.fill(out.array, 2)
    assert (out.values_after_writing(out.download()) == 2).all()
