"""Runs a CPU model's graph on the WebGPU device, for the option `device="webgpu"`."""
