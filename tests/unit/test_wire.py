import json
import os
import random
from contextlib import suppress
from pathlib import Path

import msgpack
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common import wire
from common.wire import EncodeRequest, Modality, MultimodalDataItem, MultimodalInputs, Tensor, WireError
from support.mutation import mutated

CASES = json.loads(Path(__file__).with_name("wire_vectors.json").read_text())["cases"]


def build(case):
    def tensor(_, value):
        return Tensor(value["dtype"], value["shape"], bytes.fromhex(value["hex"]))

    def positional(value, kind):
        if kind == "MultimodalDataItem":
            return list(value.values())
        if kind in ("EncodeRequest", "MultimodalInputs"):
            fields = [[list(i.values()) for i in v] if k.endswith("items") else v for k, v in value.items()]
            return [kind, *fields] if kind == "EncodeRequest" else fields
        return value

    return msgspec.convert(positional(case["value"], case["type"]), getattr(wire, case["type"]), dec_hook=tensor)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_vectors_match_byte_for_byte(case):
    message, frames = build(case), [bytes.fromhex(frame) for frame in case["frames"]]
    assert [bytes(frame) for frame in wire.encode(message)] == frames
    assert wire.decode(frames, type(message)) == message
    assert [bytes(frame) for frame in wire.encode(wire.decode(frames, type(message)))] == frames


def test_large_tensors_are_not_copied_in_either_direction():
    memory = bytearray(256)
    decoded = wire.decode(wire.encode(Tensor("uint8", [256], memory)), Tensor)
    memory[7] = 9
    assert decoded.data[7] == 9


def test_pad_values():
    assert [modality.pad_value(2**64 - 3) for modality in Modality] == [394471091, 1109965640, 1825460189]


def test_readers_fill_a_short_array_and_skip_a_long_one():
    assert wire.decode([msgpack.packb([2])], MultimodalDataItem) == MultimodalDataItem(Modality.VIDEO)
    assert wire.decode([msgpack.packb([[], *[None] * 6, "new"]), b"unnamed"], MultimodalInputs) == MultimodalInputs([])


def inline(data, code=3):
    return msgpack.ExtType(code, data)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Tensor, ["uint8", [2], 0]),
        (Tensor, ["uint8", [2], -1]),
        (Tensor, ["uint8", [2], 2]),
        (Tensor, ["uint8", [2], True]),
        (Tensor, ["uint8", [2], b"ab"]),
        (Tensor, ["uint8", [3], 1]),
        (Tensor, ["uint8", [2], inline(b"")]),
        (Tensor, ["uint8", [2], inline(b"ab", code=1)]),
        (Tensor, ["uint8", [-1, -2], 1]),
        (Tensor, ["uint8", [2.0], 1]),
        (Tensor, ["|O8", [0], inline(b"")]),
        (Tensor, ["uint8", [2], 1, None]),
        (MultimodalDataItem, []),
        (MultimodalDataItem, [4]),
        (MultimodalDataItem, [1, -1]),
        (MultimodalDataItem, [1, None, 2**63]),
        (MultimodalDataItem, [1, None, None, [[1, 2, 3]]]),
        (MultimodalDataItem, [1, None, None, None, None, None, None]),
        (MultimodalDataItem, [1, None, None, None, None, None, {}, None, None, {"a": inline(b"x", code=2)}]),
        (EncodeRequest, ["Other", None, None, "id", "host", 1, 1, []]),
        (EncodeRequest, ["EncodeRequest", None, None, "id", "host", 1, 1]),
    ],
)
def test_malformed_values_are_refused(kind, value):
    with pytest.raises(WireError):
        wire.decode([msgpack.packb(value), b"ab"], kind)


@pytest.mark.parametrize("frames", [[], [b""], [b"\x91\x01\x00"], [b"\x9a\x01" + b"\x91" * 100_000]])
def test_malformed_frames_are_refused(frames):
    with pytest.raises(WireError):
        wire.decode(frames, MultimodalDataItem)


i64, u64 = st.integers(-(2**63), 2**63 - 1), st.integers(0, 2**64 - 1)
tensors = st.integers(0, 150).flatmap(
    lambda n: st.builds(
        Tensor, st.sampled_from(["bfloat16", "<i2"]), st.just([n]), st.binary(min_size=2 * n, max_size=2 * n)
    )
)
items = st.builds(
    MultimodalDataItem,
    modality=st.sampled_from(Modality),
    hash=st.none() | u64,
    offsets=st.none() | st.lists(st.tuples(i64, i64), max_size=3),
    feature=st.none() | tensors,
    model_specific_data=st.dictionaries(st.text(max_size=40), tensors, max_size=3),
)
requests = st.builds(
    EncodeRequest,
    request_id=st.text(),
    bootstrap_host=st.text(),
    bootstrap_port=i64,
    bootstrap_room=u64,
    items=st.lists(items, max_size=3),
)


@given(requests)
def test_round_trip_in_the_shortest_form(request):
    frames = wire.encode(request)
    assert wire.decode(frames, EncodeRequest) == request
    assert msgpack.packb(msgpack.unpackb(frames[0])) == frames[0]
    assert all(len(frame) >= 256 for frame in frames[1:])


@given(requests, st.data())
def test_a_damaged_message_is_refused_or_valid(request, data):
    value, *rest = wire.encode(request)
    damaged = bytearray(value)
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    try:
        decoded = wire.decode([damaged, *rest], EncodeRequest)
    except WireError:
        return
    assert wire.decode(wire.encode(decoded), EncodeRequest) == decoded


@pytest.mark.parametrize("case", [case for case in CASES if case["type"] != "Tensor"], ids=lambda case: case["name"])
def test_a_message_with_changed_fields_is_refused_or_valid(case):
    rng, kind, (first, *rest) = random.Random(0), getattr(wire, case["type"]), map(bytes.fromhex, case["frames"])
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 12)) * 20):
        with suppress(WireError):
            decoded = wire.decode([mutated(first, rng), *rest], kind)
            assert wire.encode(wire.decode(wire.encode(decoded), kind)) == wire.encode(decoded)
