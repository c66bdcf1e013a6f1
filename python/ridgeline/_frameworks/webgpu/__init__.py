"""Arrays on a WebGPU device. No framework has those, so ridgeline has a small array type of its own."""
