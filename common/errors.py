"""Errors that are reported in one line, without a traceback."""

import traceback


class FatalError(Exception):
    """A process cannot go on. The message says why."""


class StartupError(FatalError):
    """It cannot even start as it was asked to."""


class TooLargeError(Exception):
    """The request could never fit this node."""


def without_values(error: BaseException) -> str:
    """A traceback for the log. The message of an unforeseen error may quote a prompt, so it is left out."""
    return f"{type(error).__name__} at\n{''.join(traceback.format_tb(error.__traceback__))}".rstrip()
