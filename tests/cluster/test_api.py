"""The HTTP API, as clients use it."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support import tiny
from support.cluster import Cluster, eventually, frozen
from support.media import data_url, image_part, picture, saved, user

HELLO = user("Hello")


def test_probes_models_and_fleet(cluster):
    assert cluster.http.get("/health").status_code == cluster.http.get("/ready").status_code == 200
    assert [model.id for model in cluster.openai.models.list()] == [cluster.model]
    nodes = cluster.nodes()
    assert {(node["role"], node["engine"], node["state"]) for node in nodes} == {
        ("encode", None, "ready"),
        ("prefill", cluster.engine, "ready"),
        ("decode", cluster.engine, "ready"),
    }
    assert len({node["pid"] for node in nodes}) == len({node["address"] for node in nodes}) == 3
    assert cluster.http.get("/nowhere").json()["error"]["code"] == "unknown_route"


def test_the_openai_client_streams_what_it_gets_whole(cluster):
    request = {"model": cluster.model, "messages": user(picture(1), "Hi"), "max_completion_tokens": 60, "seed": 5}
    whole = cluster.openai.chat.completions.create(**request)
    *chunks, last = cluster.openai.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens, last.usage.total_tokens) == ([], 60, whole.usage.total_tokens)
    with pytest.raises(openai.NotFoundError, match="not served"):
        cluster.openai.chat.completions.create(model="other", messages=HELLO, stream=True)


@pytest.mark.parametrize("max_tokens", [1, 2, 3])
def test_the_first_tokens_count(cluster, reference, max_tokens):
    completion = cluster.chat(HELLO, max_tokens)
    reference.check(completion, HELLO, max_tokens)
    assert (completion["usage"]["completion_tokens"], completion["choices"][0]["finish_reason"]) == (
        max_tokens,
        "length",
    )


def test_stop_strings_also_in_the_first_token_and_across_tokens(cluster, reference):
    whole = cluster.chat(HELLO)["choices"][0]
    text, boundary = whole["message"]["content"], len(reference.tokenizer.decode(whole["token_ids"][:5]))
    for stop in (text[:1], text[boundary - 2 : boundary + 2]):
        choice = cluster.chat(HELLO, stop=stop)["choices"][0]
        assert (choice["message"]["content"], choice["finish_reason"]) == (text.partition(stop)[0], "stop")
        with cluster.stream(HELLO, stop=["never", stop]) as chunks:
            assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == text.partition(stop)[0]


def test_logit_bias_and_ignore_eos(cluster):
    choice = cluster.chat(HELLO, logit_bias={tiny.EOS: 100})["choices"][0]
    assert (choice["token_ids"], choice["finish_reason"], choice["message"]["content"]) == ([tiny.EOS], "stop", "")
    assert cluster.tokens(HELLO, 4, logit_bias={tiny.EOS: 100}, ignore_eos=True) == [tiny.EOS] * 4


def test_sampling_parameters(cluster):
    greedy = cluster.tokens(HELLO)
    assert cluster.tokens(HELLO, temperature=1, top_k=1) == cluster.tokens(HELLO, temperature=1, top_p=1e-9) == greedy
    seeded = [
        cluster.tokens(HELLO, temperature=1, top_k=-1, seed=seed) for seed in (2**64 - 1, 2**64 - 1, -1, None, None)
    ]
    assert seeded[0] == seeded[1] and len(set(map(tuple, seeded))) == 4


def test_fields_that_change_nothing_are_accepted(cluster):
    idle = {
        "tools": [],
        "tool_choice": "none",
        "modalities": ["text"],
        "stop": "",
        "service_tier": "auto",
        "audio": None,
    }
    assert cluster.tokens(HELLO, **idle) == cluster.tokens(HELLO)
    empty, null = ([*HELLO, {"role": "assistant", "content": content}, *HELLO] for content in ("", None))
    assert cluster.tokens(null) == cluster.tokens(empty)


def test_a_router_takes_the_models_sampling_defaults_and_bounds_cut_media(cluster, tiny_vlm):
    tile_bytes, path = 3 * tiny.TILE**2, tiny_vlm / "generation_config.json"
    original = path.read_text()
    with Cluster(tiny_vlm) as other:
        path.write_text(json.dumps(json.loads(original) | {"top_k": 1}))
        try:
            other.start_router([node["address"] for node in cluster.nodes()], "--media-buffer-size", 10 * tile_bytes)
        finally:
            path.write_text(original)
        assert (
            other.tokens(HELLO, temperature=1) == cluster.tokens(HELLO) != other.tokens(HELLO, temperature=1, top_k=-1)
        )

        response = other.post(user(picture(5), picture(6)))  # of 7 tiles each
        assert response.status_code == 400 and "--media-buffer-size" in response.text
        with frozen(*cluster.nodes("encode")), other.abandoned(user(picture(7), picture(7))):
            eventually(lambda: cluster.nodes("prefill")[0]["running"])
            assert other.post(user(picture(5))).status_code == 503
        cluster.settle()
        assert other.post(user(picture(5))).status_code == 200


def test_penalties(cluster, reference):
    reference.check(cluster.chat(HELLO, 40, repetition_penalty=0.3), HELLO, 40, repetition_penalty=0.3)
    bias = dict.fromkeys(range(1000, 1004), 100)
    counts = [cluster.tokens(HELLO, 80, logit_bias=bias, frequency_penalty=2).count(token) for token in bias]
    assert max(counts) - min(counts) <= 4
    assert len(set(cluster.tokens(HELLO, 80, logit_bias=bias, frequency_penalty=-2, presence_penalty=-2)[10:])) == 1


def test_a_seeded_answer_survives_preemption(cluster):
    fields = {"temperature": 0.9, "top_k": 50, "top_p": 0.9, "seed": 3, "frequency_penalty": 0.5, "ignore_eos": True}
    messages = [user(f"{number} " + "d " * 560) for number in range(4)]  # 4 x 36 of 160 blocks, and each grows by 8
    alone, before = [cluster.tokens(each, 120, **fields) for each in messages], cluster.count("decode", "preemptions")
    with ThreadPoolExecutor(1) as pool:
        with frozen(cluster.node("decode")):  # so that they start together
            together = pool.submit(cluster.chat_at_once, messages, 120, **fields)
            eventually(lambda: cluster.node("prefill")["running"] == 4)
        assert [each["choices"][0]["token_ids"] for each in together.result()] == alone
    cluster.settle()
    assert cluster.count("decode", "preemptions") > before


@pytest.mark.parametrize("kwargs", [{"do_image_splitting": False}, {"size": {"longest_edge": 2 * tiny.TILE}}])
def test_processor_options(cluster, reference, kwargs):
    messages = user(picture(2), "Hi")
    reference.check(cluster.chat(messages), messages, 16)  # whose cached pieces must not be reused
    reference.check(cluster.chat(messages, mm_processor_kwargs=kwargs), messages, 16, mm_processor_kwargs=kwargs)


def test_low_detail_is_one_piece(cluster):
    completion = cluster.chat(user(image_part(data_url(saved(picture(3))), detail="low")))
    assert completion["prompt_token_ids"].count(tiny.IMAGE) == tiny.ROWS


def test_without_max_tokens_the_answer_fills_the_context(cluster):
    usage = cluster.chat(user("a " * 2000), None, ignore_eos=True)["usage"]
    assert usage["total_tokens"] == tiny.CONTEXT


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": None}]}, 400, "messages[0].content"),
        ({"messages": user({"type": "audio_url", "audio_url": {"url": "x"}})}, 400, "takes only text, image, video"),
        ({"messages": user({"type": "file", "file": {}})}, 400, "messages[0].content[0]"),
        ({"temperature": -1}, 400, "temperature"),
        ({"n": 129}, 400, "n:"),
        ({"tools": [{"type": "function"}]}, 400, "tools[0].function"),
        ({"audio": {"voice": "alloy"}}, 400, "audio: this parameter is not supported"),
        ({"logit_bias": {str(tiny.VOCABULARY): 1}}, 400, "logit_bias"),
        ({"mm_processor_kwargs": {"do_resize": False}}, 400, "do_resize"),
        ({"max_tokens": tiny.CONTEXT}, 400, f"length is {tiny.CONTEXT} tokens"),
        ({"messages": user("a " * 3000)}, 400, f"length is {tiny.CONTEXT} tokens"),
        ({"messages": user("a" * 3_000_000)}, 400, f"length is {tiny.CONTEXT} tokens"),
        ({"messages": user(*[picture(4)] * 10)}, 400, "the media needs more"),
        ({"messages": user(*[picture(4)] * 21)}, 400, "21 media items exceed"),
        ({"messages": user("a" * 5_000_000)}, 413, "body exceeds"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_their_cause(cluster, fields, status, cause):
    response = cluster.http.post("/v1/chat/completions", json=cluster.body(HELLO) | fields)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize("content", [b"", b"{", b"\xff", b"[" * 10_000, b'{"model": "\\ud800"}'], ids=range(5))
def test_a_body_that_is_not_json(cluster, content):
    response = cluster.http.post("/v1/chat/completions", content=content)
    assert (response.status_code, "JSON" in response.text) == (400, True)
