"""With this folder on PYTHONPATH, `import hpc` gets `ridgeline.compat.hpc`."""

import sys

from ridgeline.compat import hpc

sys.modules[__name__] = hpc
