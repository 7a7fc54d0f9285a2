"""`python -m covnet`, as `torchrun -m covnet` needs it."""

from covnet.cli import program

if __name__ == "__main__":
    program()
