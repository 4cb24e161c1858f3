"""The router's reader of bodies against a plain parser, with slices so small that they end everywhere."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.api.fields import SplitText
from router.api import json_body
from router.api.json_body import MAX_FIELDS, MAX_STRINGS, MAX_TEXT_BYTES, MAX_VALUES, JsonBody
from router.errors import RequestError

texts = st.text(st.sampled_from('\\"/,:{[\nua0é😀'), max_size=60)
values = st.recursive(
    texts | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=9
)


def read(data, chunk_bytes=100_000):
    body = JsonBody()
    for start in range(0, len(data), chunk_bytes):
        body.feed(data[start : start + chunk_bytes])
    return body.parse()


@given(values, st.booleans(), st.integers(8, 60), st.integers(1, 50))
def test_any_value_is_read_as_it_was_written(value, is_ascii, slice_bytes, chunk_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_body, "_SLICE_BYTES", slice_bytes)
        assert read(json.dumps(value, ensure_ascii=is_ascii).encode(), chunk_bytes) == value


@pytest.mark.parametrize("escapes", [{}, {"/": r"\/"}, {"+": r"\u002B"}], ids=["plain", "PHP", ".NET"])
def test_only_media_is_left_in_parts(escapes):
    url = "data:;base64," + "ab+/\n" * 100_000
    part = {"image_url": {"url": url}, "text": url}
    text = json.dumps({"messages": [{"content": [part]}], "tools": [{"url": url}]}).translate(str.maketrans(escapes))
    body = read(text.encode())
    (part,) = body["messages"][0]["content"]
    assert isinstance(split := part["image_url"]["url"], SplitText) and max(map(len, split.parts)) < 200_000
    assert "".join(split.parts) == part["text"] == body["tools"][0]["url"] == url


@pytest.mark.parametrize(
    "data",
    [b'["' + b"a" * 200_000, b'["' + b"a" * 200_000 + b'\\x"]', b'["\xff' + b"a" * 200_000 + b'"]'],
    ids=["cut", "escape", "byte"],
)
def test_a_damaged_long_string_is_refused(data):
    with pytest.raises(RequestError, match="not valid JSON"):
        read(data)


@pytest.mark.parametrize(
    ("item", "count", "cause"),
    [
        (b"1", MAX_VALUES, "values"),
        (b"{}", MAX_FIELDS - 1, "objects"),
        (b'""', MAX_STRINGS, "strings"),
        (b'"%b"' % (b"a" * (1 << 20)), (MAX_TEXT_BYTES >> 20) - 1, "MiB"),
    ],
    ids=["values", "fields", "strings", "text"],
)
def test_each_limit_is_exact_and_named(item, count, cause):
    assert len(read(b"[%b]" % b",".join([item] * count))) == count
    with pytest.raises(RequestError, match=cause):
        read(b"[%b]" % b",".join([item] * (count + 1)))


@given(values, st.integers(8, 60), st.integers(0, 10**6), st.sampled_from([b"", b",", b":", b'"', b"]", b"{", b"\\"]))
def test_a_damaged_body_is_refused_exactly_if_a_plain_parser_refuses_it(value, slice_bytes, place, damage):
    def outcome(parse, refusal):
        try:
            return parse(data)
        except refusal:
            return "refused"

    data = json.dumps([value, list(range(30)), dict.fromkeys("abcdefghijk", 1)]).encode()
    data = data[: place % len(data)] + damage + data[place % len(data) + 1 :]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_body, "_SLICE_BYTES", slice_bytes)
        assert outcome(read, RequestError) == outcome(msgspec.json.decode, msgspec.DecodeError)


def test_what_a_string_holds_is_not_counted():
    assert read(json.dumps(text := '",{:' * MAX_VALUES).encode()) == text
