"""`Quantized.from_checkpoint` reads what each tool writes, and gives the weight that the tool reads back."""

import pickle

import numpy as np
import pytest

import ridgeline as rl
from harness.checkpoints import COLUMNS, ROWS, awq, compressed, gptq

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_reads_as(tensors, config, expected, rtol=0.0):
    weight = rl.Quantized.from_checkpoint(tensors, config)
    torch.testing.assert_close(rl.dequantize(weight), expected.float(), rtol=rtol, atol=0)
    return weight


@pytest.mark.parametrize(
    ("preset", "changes", "format", "block"),
    [
        ("W4A16", {}, "int4", (1, 128)),
        ("W4A16", {"group_size": 32}, "int4", (1, 32)),
        ("W4A16_ASYM", {}, "int4", (1, 128)),
        ("W4A16_ASYM", {"strategy": "channel", "group_size": None}, "int4", (1, -1)),
        ("W4A16_ASYM", {"strategy": "tensor", "group_size": None}, "int4", (1, -1)),
        ("W4A16_ASYM", {"num_bits": 8}, "int8", (1, 128)),
        ("W4AFP8", {}, "int4", (1, 128)),
        ("W8A16", {}, "int8", None),
        ("W8A8", {}, "int8", (1, -1)),
        ("FP8", {}, "fp8_e4m3", (-1, -1)),
        ("FP8_DYNAMIC", {}, "fp8_e4m3", (1, -1)),
        ("FP8_BLOCK", {}, "fp8_e4m3", (128, 128)),
        ("MXFP8A16", {}, "fp8_e4m3", (1, 32)),
        ("MXFP4A16", {}, "mxfp4", (1, 32)),
        ("NVFP4A16", {}, "nvfp4", (1, 16)),
    ],
    ids=str,
)
def test_what_compressed_tensors_writes(preset, changes, format, block):
    tensors, config, expected = compressed(preset, **changes)
    # The tool returns some formats in bfloat16.
    weight = assert_reads_as(tensors, config, expected, 2.0**-8 if expected.dtype == torch.bfloat16 else 0)
    assert (weight.format, weight.block) == (format, block or weight.block)


def test_the_scheme_that_fits_is_taken_from_several():
    layers = [compressed(preset) for preset in ("W4A16", "W4A16_ASYM", "FP8_DYNAMIC")]
    groups = {f"group_{i}": config["config_groups"]["group_0"] for i, (_, config, _) in enumerate(layers)}
    for tensors, config, expected in layers:
        assert_reads_as(tensors, config | {"config_groups": groups}, expected)


def test_compressed_tensors_in_activation_order():
    tensors, config, _ = compressed("W4A16")
    groups = torch.randperm(COLUMNS).int() // 128
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    codes = (tensors["weight_packed"][..., None] >> 4 * torch.arange(8) & 15).flatten(1) - 8
    assert_reads_as(tensors | {"weight_g_idx": groups}, config, codes * tensors["weight_scale"][:, groups])


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(
    ("bits", "group", "symmetric"),
    [(4, 128, True), (4, 32, False), (4, -1, False), (8, 64, False), (8, 128, True)],
)
def test_gptq(bits, group, symmetric, version):
    weight = assert_reads_as(*gptq(bits, group, symmetric, version))
    assert (weight.zeros is None, weight.column_order) == (symmetric, None)


def test_a_gptq_zero_point_of_0_borrows_from_its_neighbour():
    tensors, config, expected = gptq(version="gptq_v2")
    scales = tensors["scales"].T.repeat_interleave(128, 1)
    expected[::8] += (tensors["qzeros"].T & 15).repeat_interleave(128, 1) * scales[::8]
    tensors["qzeros"] = (tensors["qzeros"] & ~15) - 0x11111111
    assert_reads_as(tensors, config | {"checkpoint_format": "gptq"}, expected)


def test_a_gptq_layer_with_settings_of_its_own():
    tensors, config, expected = gptq(8, 32)
    assert_reads_as(
        tensors, config | {"bits": 4, "group_size": 128, "dynamic": {"+:.*": {"bits": 8}}}, expected
    )


def in_activation_order(bits=4):
    tensors, config, expected = gptq(bits, 64)
    groups = tensors["g_idx"] = torch.randperm(COLUMNS).int() // 64

    def codes(words):
        return (words[..., None] >> torch.arange(0, 32, bits) & 2**bits - 1).flatten(1)

    expected = (codes(tensors["qweight"].T) - (codes(tensors["qzeros"]).T + 1)[:, groups]) * tensors[
        "scales"
    ].T[:, groups]
    return tensors, config | {"desc_act": True}, expected.float()


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_in_activation_order(device, bits):
    tensors, config, expected = in_activation_order(bits)
    weight = assert_reads_as(tensors, config, expected)
    weight = pickle.loads(pickle.dumps(rl.Quantized.concatenate([weight[:64], weight[64:]]))).to(device)
    x, expected = torch.randint(-3, 4, (5, COLUMNS), device=device).half(), expected.to(device)
    exact = (x.double() @ expected.double().T).half()
    for given in (weight, rl.prepare(weight, "linear")):
        torch.testing.assert_close(rl.linear(x, given), exact, rtol=0, atol=0)
    compiled = torch.compile(rl.linear, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, weight), exact, rtol=0, atol=0)
    offsets = torch.tensor([0, 2, 5], device=device)
    torch.testing.assert_close(
        rl.grouped_linear(x, rl.Quantized.stack([weight] * 2), offsets), exact, rtol=0, atol=0
    )
    first = torch.eye(COLUMNS, device=device).half()
    torch.testing.assert_close(rl.mlp(x, first, None, weight, None), exact, rtol=0, atol=0)
    by_token = rl.linear(x, weight, quantize_input="fp8_e4m3", input_block=(1, -1))
    assert (by_token - exact).float().norm() < 0.05 * exact.float().norm()


def test_activation_order_is_never_ignored():
    weight, other = (rl.Quantized.from_checkpoint(*in_activation_order()[:2]) for _ in range(2))
    with pytest.raises(TypeError, match="matmul: only the weights of linear, mlp and grouped_linear"):
        rl.matmul(torch.ones(2, ROWS), weight)
    with pytest.raises(ValueError, match="cannot be transposed"):
        _ = weight.T
    with pytest.raises(ValueError, match="cannot be sliced by columns"):
        weight[:, :64]
    with pytest.raises(ValueError, match="weight 1 has another activation order"):
        rl.Quantized.concatenate([weight, other])
    with pytest.raises(ValueError, match=r"x must be an array of shape \[..., 384\]"):
        rl.linear(torch.ones(2, 400), weight)


@pytest.mark.parametrize("group", [32, 128, -1])
def test_awq(group):
    assert_reads_as(*awq(group))


@pytest.mark.parametrize("module", ["numpy", "jax.numpy", "mlx.core"])
@pytest.mark.parametrize("make", [awq, in_activation_order])
def test_the_tensors_of_other_frameworks(make, module):
    tensors, config, expected = make()
    convert = pytest.importorskip(module).array
    weight = rl.Quantized.from_checkpoint(
        {name: convert(each.numpy()) for name, each in tensors.items()}, config
    )
    np.testing.assert_array_equal(
        rl.to_numpy(rl.linear(convert(np.eye(COLUMNS, dtype=np.float32)), weight)), expected.T
    )


def test_the_configuration_of_a_transformers_model():
    tensors, _, expected = awq()
    assert_reads_as(tensors, pytest.importorskip("transformers").AwqConfig(group_size=128), expected)


def test_fp8_by_blocks_rows_and_tensors():
    values = torch.randn(2, 200, 300).to(torch.float8_e4m3fn)
    scales = torch.rand(2, 2, 3).bfloat16()
    expected = values.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :200, :300]
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    assert_reads_as({"weight": values, "weight_scale_inv": scales}, config, expected)
    for scale, method in [
        (torch.tensor(0.3), "fp8"),
        (torch.rand(1), "fp8"),
        (torch.rand(200, 1), "fbgemm_fp8"),
    ]:
        tensors = {
            "weight": values[0],
            "weight_scale": scale,
            "input_scale": torch.ones(1),
            "bias": torch.ones(200),
        }
        assert_reads_as(tensors, {"quant_method": method}, values[0].float() * scale)


@pytest.mark.parametrize(
    "config", [{"quant_method": "modelopt", "quant_algo": "NVFP4"}, {"quantization": {"quant_algo": "NVFP4"}}]
)
def test_modelopt_s_nvfp4(config):
    """Its tensors are those of compressed-tensors, but that its global scale multiplies."""
    stored, _, expected = compressed("NVFP4A16")
    tensors = {"weight": stored["weight_packed"], "weight_scale": stored["weight_scale"]}
    assert_reads_as(
        tensors | {"weight_scale_2": 1 / stored["weight_global_scale"][0]}, config, expected, 2.0**-8
    )


def test_gpt_oss_s_mxfp4():
    unpack = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    blocks, scales = (
        torch.randint(256, (2, 24, 3, 16), dtype=torch.uint8),
        torch.randint(118, 130, (2, 24, 3), dtype=torch.uint8),
    )
    tensors = {"down_proj_blocks": blocks, "down_proj_scales": scales, "down_proj_bias": torch.ones(2, 24)}
    assert_reads_as(tensors, {"quant_method": "mxfp4"}, unpack(blocks, scales).mT)


def without(name):
    return lambda tensors, config: tensors.pop(name)


def setting(**changes):
    return lambda tensors, config: config.update(changes)


def changed(name, change):
    return lambda tensors, config: tensors.update({name: change(tensors[name])})


@pytest.mark.parametrize(
    ("make", "spoil", "text"),
    [
        (gptq, without("qzeros"), "the tensor qzeros is missing; those given are qweight, g_idx, scales"),
        (gptq, changed("scales", torch.t), r"scales has shape \[256, 3\], but must be \[3, 256\]"),
        (gptq, changed("qweight", torch.Tensor.long), "qweight is int64, but must be int32"),
        (gptq, changed("g_idx", torch.zeros_like), "g_idx must give each of the groups 128 columns"),
        (gptq, setting(bits=3), "bits is 3, but must be one of 4, 8"),
        (gptq, setting(group_size=None), "group_size is None"),
        (gptq, setting(checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        (gptq, setting(quant_method="hqq"), "quant_method is 'hqq', but must be one of 'gptq'"),
        (gptq, setting(quant_method=None), "quant_method is missing"),
        (in_activation_order, without("g_idx"), "the tensor g_idx is missing"),
        (awq, setting(version="gemv"), "version is 'gemv'"),
        (awq, setting(group_size=64), r"scales has shape \[3, 256\], but must be \[6, 256\]"),
        (lambda: compressed("W4A16_ASYM"), without("weight_zero_point"), "weight_zero_point is missing"),
        (lambda: compressed("W4A16"), setting(format="marlin-24"), "format is 'marlin-24'"),
        (lambda: compressed("W3A16"), setting(), "num_bits is 3"),
        (lambda: compressed("NVFP4A16"), without("weight_global_scale"), "weight_global_scale is missing"),
        (
            lambda: compressed("W4A16"),
            setting(transform_config={"config_groups": {"R4": {"apply": [{"location": "input"}]}}}),
            "R4 rotates activations",
        ),
    ],
)
def test_bad_input(make, spoil, text):
    tensors, config, _ = make()
    spoil(tensors, config)
    with pytest.raises((TypeError, ValueError), match=f"^from_checkpoint: .*{text}"):
        rl.Quantized.from_checkpoint(tensors, config)
