"""MLX arrays: as primitives where the extension is installed, and otherwise by way of NumPy."""
