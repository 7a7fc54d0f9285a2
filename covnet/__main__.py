"""`python -m covnet`, as `torchrun -m covnet` needs it."""

import sys

from covnet.cli import main

if __name__ == "__main__":
    sys.exit(main())
