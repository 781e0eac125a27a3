import sys

from triton_tally.cli import main

sys.exit(main())
