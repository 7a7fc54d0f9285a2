"""The same as `covnet evaluate`."""

from covnet.cli import program

if __name__ == "__main__":
    program("evaluate")
