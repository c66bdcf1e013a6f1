import sys

from ridgeline._cli.main import main

sys.exit(main())
