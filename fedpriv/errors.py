"""The error that users are meant to read."""


class FedprivError(Exception):
    """A fault that the user can mend. The command line prints it without a traceback."""
