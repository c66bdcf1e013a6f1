"""JAX arrays, through XLA's foreign function interface."""
