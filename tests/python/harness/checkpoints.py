"""One quantised layer as the usual tools write it: its tensors, their configuration, and the real weight."""

import pytest

torch = pytest.importorskip("torch")

ROWS, COLUMNS = 256, 384


def compressed(preset, weight=None, **changes):
    """The tensors and the configuration that compressed-tensors saves, and the weight that it reads back."""
    compressors = pytest.importorskip("compressed_tensors.compressors")
    quantization = pytest.importorskip("compressed_tensors.quantization")
    utils = pytest.importorskip("compressed_tensors.quantization.utils")
    original = torch.randn(ROWS, COLUMNS) + 0.3 if weight is None else weight
    layer = torch.nn.Linear(*reversed(original.shape), bias=False)
    layer.weight.copy_(original)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    quantization.initialize_module_for_quantization(layer, scheme)

    # Calibration is left to the tool's user. This one takes the range of each block.
    rows, columns = (*layer.weight_scale.shape, 1)[:2]
    blocks = layer.weight.reshape(rows, len(original) // rows, columns, -1)
    low, high, global_scale = blocks.amin((1, 3)), blocks.amax((1, 3)), None
    if hasattr(layer, "weight_global_scale"):
        global_scale = layer.weight_global_scale.data = utils.generate_gparam(low.min(), high.max())
    scales, zeros = utils.calculate_qparams(low, high, scheme.weights, global_scale)
    layer.weight_scale.data = scales.reshape(layer.weight_scale.shape)
    layer.weight_zero_point.data = zeros.reshape(layer.weight_scale.shape)

    compressors.compress_module(layer)
    stored = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format="mixed-precision")
    compressors.decompress_module(layer)
    assert (layer.weight - original).norm() < original.norm() / 4
    return stored, config.model_dump(mode="json"), layer.weight


def rounded_layer(bits, group, symmetric, shape):
    """A layer, its scales and zero points as `[N, groups]`, and its weight, which they hold exactly."""
    groups, length = (1, shape[1]) if group == -1 else (shape[1] // group, group)
    scales = 2.0 ** (torch.randint(-9, -5, (shape[0], groups)) + 4 - bits)
    zeros = (
        torch.full((shape[0], groups), 2.0 ** (bits - 1))
        if symmetric
        else torch.randint(1, 2**bits, (shape[0], groups)).float()
    )
    codes = torch.randint(2**bits, shape)
    layer = torch.nn.Linear(shape[1], shape[0], bias=False)
    layer.weight.copy_((codes - zeros.repeat_interleave(length, 1)) * scales.repeat_interleave(length, 1))
    return layer, scales, zeros


def gptq(bits=4, group=128, symmetric=False, version="gptq", shape=(ROWS, COLUMNS)):
    """Packed by AutoRound, which has a module for each version."""
    name = "qlinear_torch_zp" if version == "gptq" else "qlinear_torch"
    packer = pytest.importorskip(f"auto_round_extension.torch.{name}")
    layer, scales, zeros = rounded_layer(bits, group, symmetric, shape)
    packed = packer.QuantLinear(bits, group, shape[1], shape[0], bias=False, g_idx=True)
    packed.device = "cpu"
    packed.pack(layer, scales, zeros, device="cpu")
    config = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group,
        "sym": symmetric,
        "checkpoint_format": version,
    }
    return dict(packed.state_dict()), config, layer.weight


def awq(group=128, shape=(ROWS, COLUMNS)):
    packer = pytest.importorskip("auto_round.export.export_to_awq.utils").WQLinear_GEMM
    layer, scales, zeros = rounded_layer(4, group, False, shape)
    packed = packer.from_linear(layer, 4, group, scales=scales.T, zeros=zeros.T, device="cpu")
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}
    return dict(packed.state_dict()), config, layer.weight
