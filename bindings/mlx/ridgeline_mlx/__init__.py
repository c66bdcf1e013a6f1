"""Makes ridgeline's operations primitives of MLX. ridgeline uses this package wherever it is installed."""

import importlib.metadata

# The one release whose C++ interface the modules were compiled for.
(MLX_VERSION,) = (pin.partition("==")[2] for pin in importlib.metadata.requires("ridgeline-mlx") or ())
