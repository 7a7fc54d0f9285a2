"""The same as `covnet train`."""

import sys

from covnet.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
