import sys

from drrsim.cli import main

sys.exit(main())
