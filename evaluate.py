"""The same as `covnet evaluate`."""

import sys

from covnet.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
