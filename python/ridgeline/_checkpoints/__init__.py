"""Reads one layer of a quantised checkpoint, by the conventions of the tool that wrote it."""

from collections.abc import Mapping
from typing import Any

from ridgeline._checkpoints.compressed_tensors import read_compressed_tensors
from ridgeline._checkpoints.floats import read_fp8, read_modelopt, read_mxfp4
from ridgeline._checkpoints.integers import read_awq, read_gptq
from ridgeline._checkpoints.layer import Layer, choice
from ridgeline._ops.schema import Array
from ridgeline._quantized import Quantized

_READERS = {
    "gptq": read_gptq,
    "awq": read_awq,
    "compressed-tensors": read_compressed_tensors,
    "fp8": read_fp8,
    "fbgemm_fp8": read_fp8,
    "modelopt": read_modelopt,
    "mxfp4": read_mxfp4,
}


def read_layer(tensors: Mapping[str, Array], config: Any) -> Quantized:
    # transformers keeps a loaded model's configuration as an object.
    config = config.to_dict() if hasattr(config, "to_dict") else config
    for name, given in (("tensors", tensors), ("config", config)):
        if not isinstance(given, Mapping):
            raise TypeError(f"from_checkpoint: {name} is of type {type(given).__name__}, but must be a dict")
    # ModelOpt's own hf_quant_config.json has its settings one level down, and does not name the method.
    if "quant_method" not in config and "quant_algo" in config.get("quantization", ()):
        config = {"quant_method": "modelopt", **config["quantization"]}
    return _READERS[choice(config, "quant_method", _READERS)](Layer(tensors), config)
