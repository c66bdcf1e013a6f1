"""With this folder on PYTHONPATH, `import deep_gemm` gets `ridgeline.compat.deep_gemm`."""

import sys

from ridgeline.compat import deep_gemm

# Both names must refer to the same module objects, so that there is one set of settings.
sys.modules.update(
    {
        name.removeprefix("ridgeline.compat."): module
        for name, module in tuple(sys.modules.items())
        if f"{name}.".startswith(f"{deep_gemm.__name__}.")
    }
)
