"""The one state table of an attempt. The router feeds it what the language nodes say.

    whole, on a worker        NEW -> QUEUED -> PREFILLING -> STREAMING
    with a hand-off           NEW -> QUEUED -> PREFILLING -> SHARING_KV -> HANDING_OFF -> STREAMING
    short text, on decode     NEW -> PROPOSED -> PREFILLING -> STREAMING, or declined and then QUEUED

An encoder's `Miss`, a span of the trace and every kind of failure can come in any state.
"""

from enum import Enum, auto


class AttemptState(Enum):
    NEW = auto()
    PROPOSED = auto()
    """The decode node was asked to compute the prompt itself."""
    QUEUED = auto()
    """The prompt waits for memory or for its first embedding, on the node that prefills."""
    PREFILLING = auto()
    SHARING_KV = auto()
    """Still prefilling, and the decode node has been told where the KV lies."""
    HANDING_OFF = auto()
    """The first token is out. The prefill node is needed until the decode node has given one too."""
    STREAMING = auto()
    ENDED = auto()


class Event(Enum):
    PROPOSE = auto()
    SUBMIT = auto()
    DECLINED = auto()
    ADMITTED = auto()
    NEED = auto()
    HANDOFF = auto()
    TOKEN = auto()


TRANSITIONS: dict[tuple[AttemptState, Event], AttemptState] = {
    (AttemptState.NEW, Event.PROPOSE): AttemptState.PROPOSED,
    (AttemptState.NEW, Event.SUBMIT): AttemptState.QUEUED,
    (AttemptState.PROPOSED, Event.DECLINED): AttemptState.NEW,
    (AttemptState.PROPOSED, Event.ADMITTED): AttemptState.PREFILLING,
    (AttemptState.QUEUED, Event.NEED): AttemptState.QUEUED,  # a prompt takes blocks only when it can be computed
    (AttemptState.QUEUED, Event.ADMITTED): AttemptState.PREFILLING,
    (AttemptState.PREFILLING, Event.NEED): AttemptState.PREFILLING,
    (AttemptState.PREFILLING, Event.HANDOFF): AttemptState.SHARING_KV,
    (AttemptState.PREFILLING, Event.TOKEN): AttemptState.STREAMING,
    (AttemptState.SHARING_KV, Event.NEED): AttemptState.SHARING_KV,
    (AttemptState.SHARING_KV, Event.TOKEN): AttemptState.HANDING_OFF,
    (AttemptState.HANDING_OFF, Event.TOKEN): AttemptState.STREAMING,
    (AttemptState.STREAMING, Event.TOKEN): AttemptState.STREAMING,
}
"""Any other event is out of turn, and interrupts the attempt. Every state may also go to ENDED."""
