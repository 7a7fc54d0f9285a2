"""The error that users can act on."""


class CovnetError(Exception):
    """Bad input or a bad setting. The message names the cause and the remedy.

    The command line prints the message alone, without a traceback, and exits with status 1.
    """
