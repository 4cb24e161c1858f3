"""Damages a message so that it is often still well-formed, and gets past the decoder to the code behind."""

import msgpack

from support.tiny import CONTEXT, VOCABULARY

_LIMITS = [CONTEXT - 1, CONTEXT, VOCABULARY - 1, VOCABULARY]
_NUMBERS = [0, 1, -1, 2, 15, 16, 17, 255, *_LIMITS, 2**31 - 1, 2**31, 2**63 - 1, 2**64 - 1, -(2**63)]
_FRACTIONS = [0.0, -1.0, 1e-300, 1e-6, 0.5, 2.0, 1e38, 1e300, float("inf"), float("-inf"), float("nan")]
_TEXTS = ["", "x", "start: ", 'start: "a"+', "float32", "bfloat16", "int64", "../x", "\0", "é" * 300]
_OTHERS = [None, True, b"", b"\xff" * 32, [], [0], [[]], [2**40], {}, {1: 1.0}, {"a": 1}, msgpack.ExtType(1, b"x")]


def mutated(frame, rng, kept=()):
    """Numbers in `kept` are removed at most: a changed port would send a node to somebody else's socket."""
    root = [msgpack.unpackb(frame, strict_map_key=False)]
    for _ in range(rng.choice([1, 1, 2, 4])):
        holder, key = rng.choice(list(_places(root)))
        value = holder[key]
        if holder is not root and rng.random() < 0.08:
            del holder[key]
        elif not (type(value) is int and value in kept):
            holder[key] = _changed(value, rng)
    return msgpack.packb(root[0])


def _places(holder):
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        if isinstance(holder, dict) or len(holder) < 16 or key < 2:  # or nearly all changes would be to token ids
            yield holder, key
            if type(holder[key]) in (list, dict):
                yield from _places(holder[key])


def _changed(value, rng):
    alike = {int: _NUMBERS, float: _FRACTIONS, str: _TEXTS}.get(type(value))
    if type(value) is list and value:
        alike = [value[:-1], value + value[-1:], value[::-1], value * 3, []]
    elif type(value) is int and 1 < value < 2**62 and rng.random() < 0.3:
        alike = [value - 1, value + 1]
    choice = rng.choice(alike if alike and rng.random() < 0.85 else _NUMBERS + _FRACTIONS + _TEXTS + _OTHERS)
    return msgpack.unpackb(msgpack.packb(choice), strict_map_key=False)  # a copy
