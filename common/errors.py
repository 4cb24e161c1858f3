"""Errors that are reported in one line, without a traceback."""

import textwrap
import traceback


class FatalError(Exception):
    """A process cannot go on. The message says why."""


class StartupError(FatalError):
    """It cannot even start as it was asked to."""


class UnsupportedModelError(ValueError):
    """A model does what we cannot follow. The message says what, beginning with "it" or "its"."""


class TooLargeError(Exception):
    """The request could never fit this node."""


def summary(error: BaseException) -> str:
    """A library's error, as part of one line."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 300)


def without_values(error: BaseException) -> str:
    """A traceback for the log. The message of an unforeseen error may quote a prompt, so it is left out."""
    return f"{type(error).__name__} at\n{''.join(traceback.format_tb(error.__traceback__))}".rstrip()
