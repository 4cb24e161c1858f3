"""The traffic files of `triptych plan` and `triptych bench`."""

import asyncio
import time

import httpx
import pytest

from common.rpc.address import reserve_port
from common.scheduling.traffic import RequestClass, Targets
from triptych.bench.client import Client
from triptych.bench.inputs import BenchError, Inputs
from triptych.bench.open_loop import Send, offer, traced_send
from triptych.bench.trace import TracedRequest, rate_of, read_trace
from triptych.planner.report import context_caveat

LINES = [
    '{"timestamp": 2000, "input_length": 20, "output_length": 5, "images": 2.0, "image_size": [64, 48]}',
    '{"timestamp": 0, "input_length": 700, "output_length": 9, "hash_ids": [0, 1], "images": null, "session_id": "a"}',
]


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n")])
def test_a_file_is_read_in_order_of_arrival_however_it_was_saved(tmp_path, caplog, encoding, end):
    (path := tmp_path / "a.jsonl").write_bytes(end.join([*LINES, ""]).encode(encoding))
    trace = read_trace(path)
    assert trace == [TracedRequest(700, 9, 0, (0, 1)), TracedRequest(20, 5, 2000, images=2, image_size=(64, 48))]
    assert rate_of(trace) == 0.5 and "have no effect: 'session_id'" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "has no requests"),
        (LINES[0].encode("utf-16"), "as UTF-8"),
        (f"{LINES[0]}\n{{".encode(), "line 2"),
        (b'{"input_length": 3}', "line 1: .*output_length"),
        (b'{"input_length": 3, "output_length": 0}', "line 1: .*output_length"),
        (b"[1]", "line 1"),
        (f'{LINES[0]}\n{{"input_length": 3, "output_length": 1}}'.encode(), "line 2: it has no timestamp"),
        (b'{"input_length": 3.5, "output_length": 1}', "line 1: .*input_length"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, cause):
    (path := tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(BenchError, match=cause):
        read_trace(path)


def test_requests_share_just_the_prefix_that_their_ids_do():
    def words(hash_ids, salt=0):
        return traced_send(TracedRequest(1200, 1, hash_ids=hash_ids), 0, inputs, salt).parts()[0].split()

    inputs = Inputs(0)
    first, second = words((0, 1, 2)), words((0, 3))
    assert len(first) == len(second) == 1192
    assert first[:512] == second[:512] != words((0, 1), salt=1)[:512] and first[512:530] != second[512:530]


def test_a_plan_warns_of_contexts_much_longer_than_those_that_were_measured():
    short, long = ([RequestClass(1, False, 0, 0, tokens, tokens, 9)] for tokens in (400, 7000))
    assert "about 400 tokens, and these have 7,000" in context_caveat(short, long)
    assert context_caveat(long, long) is context_caveat(long, short) is context_caveat([], short) is None


def test_a_client_that_cannot_make_its_media_in_time_says_so(caplog):
    def slow_parts():
        time.sleep(1.6)
        return ["Hi"]

    async def replay():
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{reserve_port()}", trust_env=False) as http:
            await offer(Client(http, "model", []), [Send(0, slow_parts, 1, True)], Targets())

    asyncio.run(replay())
    assert "sent 1 of 1 requests late" in caplog.text
