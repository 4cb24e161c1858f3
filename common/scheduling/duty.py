"""The two jobs of a language node."""

from enum import StrEnum


class Duty(StrEnum):
    """What a node is able to do, what a worker is meant to do, or what a node does for one request."""

    PREFILL = "prefill"
    BOTH = "both"
    DECODE = "decode"
    STANDBY = "standby"
    """It leaves its device to the node beside it. An encoder can have this duty too."""

    def __init__(self, value: str) -> None:
        self.prefills = value in ("prefill", "both")
        self.decodes = value in ("decode", "both")


class DutyChoice(StrEnum):
    """What an operator may ask of a worker."""

    AUTO = "auto"
    BOTH = "both"
    PREFILL = "prefill"
    DECODE = "decode"
    STANDBY = "standby"
