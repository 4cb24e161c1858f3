"""The two jobs of a language node."""

from enum import StrEnum


class Duty(StrEnum):
    """What a node is able to do, what a worker is meant to do, or what a node does for one request."""

    PREFILL = "prefill"
    BOTH = "both"
    DECODE = "decode"

    @property
    def prefills(self) -> bool:
        return self is not Duty.DECODE

    @property
    def decodes(self) -> bool:
        return self is not Duty.PREFILL
