"""The error that a command reports in one line, without a traceback."""


class StartupError(Exception):
    """A process cannot start as it was asked to. The message says why."""
