"""The same as `covnet train`."""

from covnet.cli import program

if __name__ == "__main__":
    program("train")
