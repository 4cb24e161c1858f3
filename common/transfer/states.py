"""The one state table of a hand-off. Both peers feed it every message that they send or receive."""

from enum import Enum, auto

from common.rpc.rooms import Ack, Ask, Confirm, Fail, Part, RoomMessage


class RoomState(Enum):
    IDLE = auto()
    ASKED = auto()
    OFFERED = auto()
    COPIED = auto()
    DONE = auto()
    FAILED = auto()


class OutOfTurnError(Exception):
    """A peer sent a message that its state does not allow."""


_TABLE: dict[tuple[RoomState, type[RoomMessage], bool], RoomState] = {
    # state, message, whether that is the last part
    (RoomState.IDLE, Ask, False): RoomState.ASKED,
    (RoomState.ASKED, Part, False): RoomState.ASKED,
    (RoomState.ASKED, Part, True): RoomState.OFFERED,
    (RoomState.OFFERED, Ack, False): RoomState.COPIED,
    (RoomState.COPIED, Confirm, False): RoomState.DONE,
    **{
        (state, Fail, False): RoomState.FAILED for state in RoomState if state not in (RoomState.DONE, RoomState.FAILED)
    },
}


def advance(state: RoomState, message: RoomMessage) -> RoomState:
    following = _TABLE.get((state, type(message), isinstance(message, Part) and message.last))
    if following is None:
        raise OutOfTurnError(f"the peer sent {type(message).__name__} in state {state.name}")
    return following
