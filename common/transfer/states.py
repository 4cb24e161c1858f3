"""The one state table of a hand-off. Both peers feed it every message that they send or receive."""

from enum import Enum, auto

from common.rpc.rooms import Ack, Ask, Confirm, Fail, Part, RoomMessage


class State(Enum):
    IDLE = auto()
    ASKED = auto()
    OFFERED = auto()
    COPIED = auto()
    DONE = auto()
    FAILED = auto()


class OutOfTurnError(Exception):
    """A peer sent a message that its state does not allow."""


_TABLE: dict[tuple[State, type[RoomMessage], bool], State] = {
    # state, message, whether that is the last part
    (State.IDLE, Ask, False): State.ASKED,
    (State.ASKED, Part, False): State.ASKED,
    (State.ASKED, Part, True): State.OFFERED,
    (State.OFFERED, Ack, False): State.COPIED,
    (State.COPIED, Confirm, False): State.DONE,
    **{(state, Fail, False): State.FAILED for state in State if state not in (State.DONE, State.FAILED)},
}


def advance(state: State, message: RoomMessage) -> State:
    following = _TABLE.get((state, type(message), isinstance(message, Part) and message.last))
    if following is None:
        raise OutOfTurnError(f"the peer sent {type(message).__name__} in state {state.name}")
    return following
