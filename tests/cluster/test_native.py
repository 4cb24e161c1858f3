"""The native and batch APIs: their JSON as it is on the wire, and the Python client."""

import asyncio
import base64
import json
from contextlib import aclosing

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from support.cluster import Cluster, eventually, frozen
from support.media import data_url, picture, saved, user
from triptych.client import Client, ConnectionLostError, ExecuteBatch, ExecuteMessage, Message, Sampling, TriptychError

NOTHING = {"input_tokens": 0, "output_tokens": 0, "cached_tokens": 0}
DONE = {"Tokens": {"text": "", "finished": True, "finish_reason": "stop", "usage": NOTHING, "error": None}}
HELLO = [Message(role="User", content="Hello")]


def opened(cluster, **options):
    return connect(f"ws://127.0.0.1:{cluster.port}/v1/native", proxy=None, **options)


def inference(cluster, **fields):
    sampling = {"max_tokens": 16, "temperature": 0, "top_p": 0.95, "stop": [], "seed": None}
    request = {"model": {"name": cluster.model, "revision": None}, "sampling": sampling, "deadline": None}
    return {"Inference": request | {"prompt": {"Chat": [{"role": "User", "content": "Hello"}]}} | fields}


def send(socket, id_, kind):
    socket.send(json.dumps({"id": id_, "kind": kind}))


def receive(socket):
    message = json.loads(socket.recv(60))
    return message["id"], message["event"]


def test_requests_share_a_connection_and_answer_as_the_openai_route_does(cluster):
    expected = cluster.chat(user("Hello"))
    text, events = expected["choices"][0]["message"]["content"], {0: [], 2**64 - 1: []}
    with opened(cluster) as socket:
        send(socket, 0, inference(cluster, stream=True, priority="Interactive", deadline={"secs": 600, "nanos": 5}))
        send(socket, 2**64 - 1, inference(cluster, stream=False, priority="Background"))
        while not all(own and own[-1]["finished"] for own in events.values()):
            id_, event = receive(socket)
            events[id_].append(event["Tokens"])
        send(socket, 0, "DescribeFleet")
        fleet = receive(socket)[1]["FleetDescription"]
    (*parts, last), (whole,) = events.values()
    usage = {"input_tokens": expected["usage"]["prompt_tokens"], "output_tokens": 16, "cached_tokens": 0}
    assert last == {"text": "", "finished": True, "finish_reason": "length", "usage": usage, "error": None}
    assert whole == last | {"text": text}
    assert "".join(part["text"] for part in parts) == text and parts[0].keys() == {"text", "finished"}
    assert fleet["models"] == cluster.http.get("/v1/fleet").json()["models"] and len(fleet["nodes"]) == 3


def test_cancel_ends_its_target_and_closing_ends_the_rest(cluster):
    with frozen(cluster.node("decode")):
        with opened(cluster) as socket:
            for id_ in (1, 2):
                send(socket, id_, inference(cluster))
            eventually(lambda: cluster.node("prefill")["running"] == 2)
            send(socket, 1, "DescribeFleet")
            id_, event = receive(socket)
            assert id_ is None and "in use" in event["Tokens"]["error"]["message"]
            send(socket, 3, {"Cancel": 1})
            id_, event = receive(socket)
            assert (id_, event["Tokens"]["error"]["kind"], receive(socket)) == (1, "Cancelled", (3, DONE))
            send(socket, 4, {"Cancel": 1})
            assert receive(socket) == (4, DONE)
            eventually(lambda: cluster.node("prefill")["running"] == 1)
        eventually(lambda: not cluster.node("prefill")["running"])


def test_a_bad_message_gets_its_error_and_the_connection_goes_on(cluster):
    kinds = [
        (inference(cluster, model={"name": "other"}), "UnknownModel"),
        (inference(cluster, model={"name": cluster.model, "revision": "other"}), "UnknownModel"),
        ({"LoadModel": {"name": "/etc", "revision": None}}, "UnknownModel"),
        ({"UnloadModel": {"name": "other", "revision": None}}, "UnknownModel"),
        (inference(cluster, deadline={"secs": 0, "nanos": 1}), "DeadlineUnmeetable"),
        (inference(cluster, prompt={"Tokens": [1]}), "InvalidRequest"),
        (inference(cluster, prompt={}), "InvalidRequest"),
        (inference(cluster, sampling={"seed": -1}), "InvalidRequest"),
        (inference(cluster, sampling={"max_tokens": 10**6}), "InvalidRequest"),
        *((kind, "InvalidRequest") for kind in ("Reboot", None, {}, {"Cancel": True}, {"Inference": 1})),
    ]
    with opened(cluster) as socket:
        for frame in ("{", "[]", b"{}", '{"id": -1, "kind": "DescribeFleet"}', '{"id": true}'):
            socket.send(frame)
            id_, event = receive(socket)
            assert (id_, event["Tokens"]["error"]["kind"]) == (None, "InvalidRequest")
        for number, (kind, error) in enumerate(kinds):
            send(socket, number, kind)
            id_, event = receive(socket)
            assert (id_, event["Tokens"]["finished"], event["Tokens"]["error"]["kind"]) == (number, True, error)
    with pytest.raises(InvalidStatus, match="403"), opened(cluster, origin="http://elsewhere.example"):
        pass


def test_execute_takes_images_and_tells_the_usage_once(cluster):
    image, expected = saved(picture(30)), cluster.chat(user("What?", picture(30), picture(30)))
    parts = [{"type": "text", "text": "What?"}, {"type": "image_url", "url": data_url(image)}]
    parts.append({"type": "image_base64", "mime": "image/png", "data": base64.b64encode(image).decode()})
    sampling = dict.fromkeys(["top_p", "top_k", "presence_penalty", "frequency_penalty", "seed"])
    batch = {"request_id": "r-1", "model": cluster.model, "messages": [{"role": "user", "content": parts}]}
    batch |= {"estimated_tokens": 0, "sampling": sampling | {"temperature": 0, "max_tokens": 16, "stop": []}}
    whole = cluster.http.post("/v1/execute", json=batch | {"stream": False}).json()
    text, usage = expected["choices"][0]["message"]["content"], whole["usage"]
    assert whole == {"request_id": "r-1", "text": text, "usage": usage, "finish_reason": "length"}
    assert (usage["input_tokens"], usage["output_tokens"]) == (expected["usage"]["prompt_tokens"], 16)
    *chunks, last = map(json.loads, cluster.http.post("/v1/execute", json=batch | {"stream": True}).text.splitlines())
    assert all(chunk.keys() == {"request_id", "text_delta"} for chunk in chunks)
    assert "".join(chunk["text_delta"] for chunk in (*chunks, last)) == text
    assert (last["finish_reason"], last["usage"]) == ("length", usage)


def test_the_client(cluster):
    sampling = Sampling(max_tokens=12, seed=2**64 - 1)
    batch = ExecuteBatch(request_id="r", model=cluster.model, messages=[ExecuteMessage(role="user", content="Hi")])
    batch.sampling.max_tokens, batch.sampling.seed = 5, 1

    async def use():
        async with Client(cluster.url) as client:
            replies = await asyncio.gather(
                *(client.generate(cluster.model, HELLO, sampling=sampling) for _ in range(5))
            )
            parts = [part.text async for part in client.stream(cluster.model, HELLO, sampling=sampling)]
            assert {reply.text for reply in replies} == {"".join(parts)}
            assert (await client.generate(cluster.model, "a " * 2000)).usage.output_tokens < 50
            chunks = [chunk.text_delta async for chunk in client.execute_stream(batch)]
            assert (await client.execute(batch)).text == "".join(chunks)
            for call in (client.generate("other", "Hi"), client.execute(batch.model_copy(update={"model": "other"}))):
                with pytest.raises(TriptychError, match="not served") as caught:
                    await call
                assert caught.value.kind == "UnknownModel"
            with frozen(cluster.node("decode")):
                async with aclosing(client.stream(cluster.model, HELLO, sampling=sampling)) as stream:
                    await anext(stream)
                    await asyncio.to_thread(eventually, lambda: cluster.node("prefill")["running"])
                await asyncio.to_thread(eventually, lambda: not cluster.node("prefill")["running"])
            assert len((await client.describe_fleet()).nodes) == 3

    asyncio.run(use())


def test_a_stream_that_breaks_ends_with_its_error(cluster):
    batch = ExecuteBatch(request_id="r", model=cluster.model, messages=[ExecuteMessage(role="user", content="Hello")])
    batch.sampling.temperature = 0

    async def use(other):
        async with Client(other.url) as client:
            with frozen(cluster.node("decode")), pytest.raises(TriptychError, match="no token came"):
                chunks = client.execute_stream(batch)
                assert (await anext(chunks)).text_delta
                await anext(chunks)
            await client.describe_fleet()
            other.processes[0].terminate()
            other.processes[0].wait(30)
            with pytest.raises(ConnectionLostError):
                await client.describe_fleet()

    with Cluster(cluster.model) as other:
        other.start_router([node["address"] for node in cluster.nodes()], "--stall-timeout-s", 2)
        asyncio.run(use(other))
