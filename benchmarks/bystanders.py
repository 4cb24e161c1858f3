"""What heavy requests, many clients and a busy host do to somebody else. Each process runs under a cap on memory."""

import argparse
import base64
import http.client
import json
import multiprocessing
import random
import re
import resource
import socket
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import mean, median

import psutil
from transformers import AutoConfig, GenerationConfig
from websockets.sync.client import connect

from common.api.fields import MAX_MESSAGES, MAX_PARTS
from common.engine.grammar import MAX_PROPERTIES
from router.api.json_body import MAX_FIELDS, MAX_STRINGS, MAX_TEXT_BYTES, MAX_VALUES
from support import tiny
from support.cluster import Cluster
from support.documents import numbered, pdf, stream
from support.media import data_url, image_part, picture, saved, user

CHAT, HELLO = "/v1/chat/completions", user("Hello")
HEADROOM_BYTES = 3 << 30
BUSY_CLIENTS, PROBES = 128, 200
processes = multiprocessing.get_context("fork")


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


def optional(count):
    properties = {f"p{number}": {"type": "boolean"} for number in range(count)}
    return schema({"type": "object", "properties": properties, "additionalProperties": False})


def short_messages(count):
    return {"messages": [{"role": "user", "content": "a"}] * count}


def low(url):
    return {"messages": user(image_part(url, detail="low"))}


def largest_pdf():
    """As many pages as the tiny model's context takes, each a scan with the most pixels."""
    entries = "/Subtype /Image /Width 14400 /Height 14400 /BitsPerComponent 8 /ColorSpace /DeviceGray"
    scan = stream(picture(3, (14_400, 14_400)).convert("L").tobytes(), entries)
    pages = [f"{560 + number} 0 0 792 0 0 cm /Scan Do" for number in range(48)]
    return pdf(*pages, resources="/XObject << /Scan 4 0 R >>", objects=[scan])


def heavy_requests(vocabulary, eos):
    """By name, a function that makes the fields. Those with a prompt are completions."""
    png, sampled = saved(picture(1)), {"temperature": 1, "ignore_eos": True}
    tool = {"type": "object", "properties": {"a": {"type": "string"}}}
    return {
        "nothing": dict,
        "330,000 messages": lambda: short_messages(330_000),
        "1,000,000 messages": lambda: short_messages(1_000_000),
        "128 choices, 20 logprobs": lambda: (
            {"n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 256} | sampled
        ),
        "128 choices, whole bias": lambda: {"n": 128, "logit_bias": dict.fromkeys(range(vocabulary), 1)} | sampled,
        "32 choices, 5,000 enum values": lambda: {"n": 32} | schema({"enum": [f"value {n}" for n in range(5000)]}),
        "2,000 optional properties": lambda: optional(2000),
        "1,500 end tokens": lambda: {"logit_bias": {eos: 100}, "ignore_eos": True, "max_tokens": 1500},
        "most messages": lambda: short_messages(MAX_MESSAGES),
        "most parts": lambda: {"messages": user(*["a"] * MAX_PARTS) * 6},
        "most token ids": lambda: {"prompt": [1000] * (MAX_VALUES - 10)},
        "most strings": lambda: {"metadata": {"a": [str(n) for n in range(MAX_STRINGS - 20)]}},
        "most fields": lambda: {"logit_bias": dict.fromkeys(range(MAX_FIELDS - 20), 1)},
        "most unknown fields": lambda: {f"f{n}": 1 for n in range(MAX_FIELDS - 20)},
        "most objects": lambda: {"metadata": {"a": [{}] * (MAX_FIELDS - 20)}},
        "most text": lambda: {"messages": user("é" * (MAX_TEXT_BYTES // 6 - 1000))},
        "most tools": lambda: {
            "tools": [{"type": "function", "function": {"name": f"t{n}", "parameters": tool}} for n in range(512)],
            "tool_choice": "required",
        },
        "most properties": lambda: {"n": 16} | optional(MAX_PROPERTIES),
        "most stops": lambda: {"stop": [f"{n:a>1024}" for n in range(64)], "max_tokens": 256} | sampled,
        "most images": lambda: {
            "messages": user(*[image_part(data_url(saved(picture(n))), detail="low") for n in range(256)])
        },
        "most pixels": lambda: low(data_url(saved(picture(2, (14_400, 14_400)), "JPEG"))),
        "most pages": lambda: low(data_url(numbered(256))),
        "largest PDF": lambda: low(data_url(largest_pdf())),
        "largest body": lambda: low("data:;base64," + base64.b64encode(png.ljust(767 << 20, b"\0")).decode()),
        "largest download": lambda: low(serve_once(png, 4 << 30)),
    }


def serve_once(beginning, size_bytes):
    def serve():
        with server, server.accept()[0] as peer:
            peer.recv(1 << 16)
            peer.sendall(
                b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size_bytes + beginning.ljust(1 << 20, b"\0")
            )
            for _ in range((size_bytes >> 20) - 1):
                peer.sendall(bytes(1 << 20))

    server = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=serve, daemon=True).start()
    return f"http://127.0.0.1:{server.getsockname()[1]}/"


def call(connection, path, body=None):
    with suppress(ConnectionError):  # it was refused before its end
        connection.request("POST" if body else "GET", path, body)
    response = connection.getresponse()
    while response.read(1 << 20):
        pass
    return response.status


def stream_for_ever(cluster, worst_gap_s):
    body = json.dumps(cluster.body(HELLO, 1000, stream=True, ignore_eos=True))
    while True:
        connection, last_s = http.client.HTTPConnection("127.0.0.1", cluster.port), None
        connection.request("POST", CHAT, body)
        for _ in connection.getresponse():
            now_s = time.perf_counter()
            worst_gap_s.value, last_s = max(worst_gap_s.value, now_s - (last_s or now_s)), now_s


@contextmanager
def running(target, *arguments):
    process = processes.Process(target=target, args=arguments, daemon=True)
    process.start()
    try:
        yield
        assert process.is_alive(), f"{target.__name__} has failed"
    finally:
        process.kill()


def beside_heavy_requests(cluster, only):
    config, worst_gap_s = AutoConfig.from_pretrained(cluster.model), processes.RawValue("d")
    eos = GenerationConfig.from_pretrained(cluster.model).eos_token_id

    def measure(name, send):
        worst_gap_s.value, started_s = 0, time.perf_counter()
        outcome, took_s = send(), time.perf_counter() - started_s
        time.sleep(1)  # memory is freed after the reply
        print(f"{name:32} {outcome!s:16} {took_s:7.2f} s   worst gap {worst_gap_s.value:.3f} s", flush=True)

    def largest_frame():
        chat = [{"role": "User", "content": "a" * 450}] * MAX_MESSAGES
        request = {"Inference": {"model": {"name": cluster.model}, "prompt": {"Chat": chat}}}
        with connect(f"ws://127.0.0.1:{cluster.port}/v1/native", proxy=None) as native:
            native.send(json.dumps({"id": 1, "kind": request}))
            return json.loads(native.recv())["event"]["Tokens"]["error"]["kind"]

    with running(stream_for_ever, cluster, worst_gap_s):
        for name, make in heavy_requests(config.get_text_config().vocab_size, eos).items():
            if re.search(only, name):
                fields = {"model": cluster.model, "max_tokens": 32} | make()
                path = "/v1/completions" if "prompt" in fields else CHAT
                body = json.dumps(fields if "prompt" in fields else {"messages": HELLO} | fields).encode()
                connection = http.client.HTTPConnection("127.0.0.1", cluster.port)
                measure(name, partial(call, connection, path, body))
        if re.search(only, "largest frame"):
            measure("largest frame", largest_frame)


def keep_busy(cluster):
    def client():
        connection = http.client.HTTPConnection("127.0.0.1", cluster.port)
        while call(connection, CHAT, body) == 200:
            pass

    body = json.dumps(cluster.body(HELLO, 32, stream=True, ignore_eos=True))
    clients = [threading.Thread(target=client) for _ in range(BUSY_CLIENTS)]
    for each in clients:
        each.start()
    clients[0].join()


def probes_under_load(cluster):
    def timed(connection):
        time.sleep(random.uniform(0, 0.05))
        started_s = time.perf_counter()
        assert call(connection, "/health") == 200
        return time.perf_counter() - started_s

    new = partial(http.client.HTTPConnection, "127.0.0.1", cluster.port)
    with running(keep_busy, cluster):
        time.sleep(3)
        kept = new()
        times_s = list(zip(*((timed(kept), timed(new())) for _ in range(PROBES)), strict=True))
        for name, each in zip(("kept", "new"), times_s, strict=True):
            print(
                f"/health on a {name} connection: median {1000 * median(each):.1f} ms, mean {1000 * mean(each):.1f} ms"
            )
        started_s, burst = time.perf_counter(), [new() for _ in range(400)]
        for connection in burst:
            connection.request("GET", "/health")
        assert all(connection.getresponse().status == 200 for connection in burst)
        print(f"400 new connections at once: the last after {time.perf_counter() - started_s:.2f} s")


def beside_a_busy_process(cluster):
    def photo_s(seed):
        started_s = time.perf_counter()
        cluster.chat(user(image_part(data_url(saved(picture(seed))), detail="low")), 1)
        return time.perf_counter() - started_s

    def spin():
        while True:
            pass

    alone_s = median(map(photo_s, range(1000, 1005)))
    with running(spin):
        beside_s = median(map(photo_s, range(1005, 1010)))
    print(f"A one-tile photo: {alone_s:.2f} s alone, {beside_s:.2f} s beside a busy process")


def cap_memory(cluster):
    for process in psutil.Process(cluster.launcher["pid"]).children(recursive=True):
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + HEADROOM_BYTES,) * 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `triptych up`.")
    parser.add_argument("--model", help="by default, a tiny one with random weights")
    parser.add_argument("--engine", default="torch", choices=["torch", "vllm"])
    parser.add_argument("--only", default="", help="run only the cases whose name matches this pattern")
    options, flags = parser.parse_known_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(
            options.model or tiny.save_vlm(Path(folder)), prints_log=False, engine=options.engine, patient=False
        ) as cluster,
    ):
        cluster.up("--media-networks", "127.0.0.1", *flags)
        cap_memory(cluster)
        beside_heavy_requests(cluster, options.only)
        if re.search(options.only, "busy clients"):
            probes_under_load(cluster)
        if re.search(options.only, "busy process"):
            beside_a_busy_process(cluster)
        print(cluster.log().partition("playground")[2].partition("\n")[2], end="")


if __name__ == "__main__":
    main()
