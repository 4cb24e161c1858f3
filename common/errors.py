"""Errors that are reported in one line, without a traceback."""


class StartupError(Exception):
    """A process cannot start as it was asked to. The message says why."""


class TooLargeError(Exception):
    """The request could never fit this node."""
