"""The two jobs of a language node."""

from enum import StrEnum


class Duty(StrEnum):
    """What a node is able to do, what a worker is meant to do, or what a node does for one request."""

    PREFILL = "prefill"
    BOTH = "both"
    DECODE = "decode"

    def __init__(self, value: str) -> None:
        self.prefills = value != "decode"
        self.decodes = value != "prefill"
