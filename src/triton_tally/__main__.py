import sys

from triton_tally.cli import main

# MPI workers import the main module of the process that spawned them, and must not run its command again.
if __name__ == "__main__":
    sys.exit(main())
