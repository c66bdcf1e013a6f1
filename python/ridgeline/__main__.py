import sys

from ridgeline._cli import main

sys.exit(main())
