"""Completions, several choices, logprobs, schemas and tools, through the `openai` client."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch

from support import tiny
from support.media import picture, user
from support.tools import CITY, TOOLS, calls, held_to, streamed

HELLO = user("Hello")


def test_completions_continue_texts_and_token_ids_as_the_reference_does(cluster, reference):
    texts = ["The capital of Norway is", "1, 2, 3,"]
    ids = [reference.tokenizer.encode(text) for text in texts]
    outputs = [reference.model.generate(torch.tensor([each]), max_new_tokens=16, do_sample=False)[0] for each in ids]
    expected = [reference.tokenizer.decode(each, skip_special_tokens=True) for each in outputs]
    request = {"model": cluster.model, "temperature": 0, "echo": True}
    for prompt in (texts, ids):
        completion = cluster.openai.completions.create(prompt=prompt, **request)
        assert [choice.text for choice in completion.choices] == expected
        assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (len(ids[0] + ids[1]), 32)
    chunks = cluster.openai.completions.create(prompt=ids[0], stream=True, **request | {"echo": False})
    assert texts[0] + "".join(chunk.choices[0].text for chunk in chunks) == expected[0]


def test_choices_differ_and_share_their_prompt(cluster):
    request = {"model": cluster.model, "messages": user(picture(20), "Hi"), "max_tokens": 12, "seed": 4}
    encoded = cluster.count("encode", "pieces_encoded")
    three = cluster.openai.chat.completions.create(**request, n=3)
    one = cluster.openai.chat.completions.create(**request)
    texts = [choice.message.content for choice in three.choices]
    assert len(set(texts)) == 3 and texts[0] == one.choices[0].message.content
    assert [choice.message.content for choice in streamed(cluster, **request, n=3).choices] == texts
    assert (three.usage.prompt_tokens, three.usage.completion_tokens) == (one.usage.prompt_tokens, 36)
    assert three.usage.prompt_tokens_details.cached_tokens < 32 < one.usage.prompt_tokens_details.cached_tokens
    cluster.settle()
    assert cluster.count("encode", "pieces_encoded") - encoded == 7


def test_logprobs_are_the_models_own(cluster, reference):
    fields = {"logprobs": True, "top_logprobs": 3, "temperature": 0.5, "seed": 1, "frequency_penalty": 1}
    completion = cluster.chat(HELLO, 8, **fields)
    prompt, (choice,) = completion["prompt_token_ids"], completion["choices"]
    logits = reference.model(torch.tensor([prompt + choice["token_ids"]])).logits[0, len(prompt) - 1 : -1]
    for row, token, told in zip(
        logits.log_softmax(-1), choice["token_ids"], choice["logprobs"]["content"], strict=True
    ):
        assert told["logprob"] == pytest.approx(row[token].item(), abs=1e-3)
        assert [each["logprob"] for each in told["top_logprobs"]] == pytest.approx(
            row.topk(3).values.tolist(), abs=1e-3
        )
    controls = reference.tokenizer.get_added_vocab()  # which print nothing
    spelled = b"".join(bytes(told["bytes"]) for told in choice["logprobs"]["content"] if told["token"] not in controls)
    assert spelled.decode(errors="replace") == choice["message"]["content"]
    with cluster.stream(HELLO, 8, **fields) as chunks:
        parts = [chunk["choices"][0]["logprobs"] for chunk in chunks]
    assert [part["content"][0]["bytes"] for part in parts[1:]] == [t["bytes"] for t in choice["logprobs"]["content"]]
    (end,) = cluster.chat(HELLO, logprobs=True, logit_bias={tiny.EOS: 100})["choices"][0]["logprobs"]["content"]
    assert (end["token"], end["top_logprobs"]) == ("<end_of_utterance>", [])


def test_logprobs_of_a_text_completion(cluster, reference):
    (choice,) = cluster.openai.completions.create(model=cluster.model, prompt="Hi", temperature=0, logprobs=2).choices
    table = choice.logprobs
    assert table.token_logprobs == [max(top.values()) for top in table.top_logprobs]
    controls = reference.tokenizer.get_added_vocab()
    for token, offset in zip(table.tokens, table.text_offset, strict=True):
        if token not in controls and "\\x" not in token:  # those print nothing, and these are parts of characters
            assert choice.text.startswith(token, offset)


def test_text_offsets_pass_over_control_tokens_and_count_broken_characters(cluster, reference):
    pieces = ["Ġthe", "Ġand", "<row_1_col_1>", "Ã", "©"]  # the last two are the bytes of é
    bias = dict.fromkeys(reference.tokenizer.convert_tokens_to_ids(pieces), 100)
    request = {"model": cluster.model, "prompt": "Hi", "max_tokens": 200, "temperature": 2, "seed": 0, "logprobs": 0}
    (choice,) = cluster.openai.completions.create(**request, logit_bias=bias).choices
    places = list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))
    assert len(set(choice.logprobs.tokens)) == len(pieces) and {"é", "\ufffd"} <= set(choice.text)
    assert all(choice.text.startswith(token, offset) for token, offset in places if token in (" the", " and"))


def test_a_schema_holds_from_the_first_token_on(cluster):
    class Verdict(pydantic.BaseModel):
        mood: Literal["glad", "sad", "naïve 😀"]
        sure: bool

    request = {"model": cluster.model, "messages": user(picture(21)), "max_tokens": 200, "n": 4, "seed": 0}
    choices = cluster.openai.chat.completions.parse(**request, response_format=Verdict).choices
    assert all(isinstance(choice.message.parsed, Verdict) and choice.finish_reason == "stop" for choice in choices)
    closing = dict.fromkeys([18, 109], 30)  # a quotation mark and a brace
    (choice,) = cluster.chat(HELLO, 200, response_format={"type": "json_object"}, logit_bias=closing)["choices"]
    assert isinstance(json.loads(choice["message"]["content"]), dict)


def test_a_schema_holds_across_preemption(cluster):
    schema = {"type": "array", "items": {"enum": [1, 20, "x"]}, "minItems": 150, "maxItems": 150}
    fields = {"response_format": held_to(schema), "temperature": 1, "seed": 2}
    alone, before = cluster.chat(HELLO, 1500, **fields)["choices"], cluster.count("decode", "preemptions")
    jsonschema.validate(json.loads(alone[0]["message"]["content"]), schema)
    assert [each["choices"] for each in cluster.chat_at_once([HELLO] * 8, 1500, **fields)] == [alone] * 8
    cluster.settle()
    assert cluster.count("decode", "preemptions") > before


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}], ids=str)
def test_a_forced_call_has_valid_arguments_whole_and_streamed(cluster, choice):
    request = {"model": cluster.model, "messages": HELLO, "tools": TOOLS, "tool_choice": choice, "seed": 1, "n": 4}
    request |= {"max_tokens": 300, "parallel_tool_calls": False, "stop": ["\n", "<", "name"]}
    whole, stream = cluster.openai.chat.completions.create(**request), streamed(cluster, **request)
    assert [calls(each.message) for each in whole.choices] == [calls(each.message) for each in stream.choices]
    for each in whole.choices:
        ((name, arguments),) = calls(each.message)
        assert (each.finish_reason, each.message.content) == ("tool_calls", None)
        if (name, arguments, choice) != ("clock", {}, "required"):
            assert name == "weather"
            jsonschema.validate(arguments, CITY)
    for cut in cluster.openai.chat.completions.create(**request | {"max_tokens": 3}).choices:
        assert (cut.finish_reason, cut.message.content) == ("length", "")


def test_earlier_calls_and_their_results_reach_any_model(cluster, reference):
    call = {"id": "c", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    messages = [{"role": "developer", "content": "Be brief"}, *HELLO, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "c", "content": "noon"})
    prompt = reference.tokenizer.decode(cluster.chat(messages, 1)["prompt_token_ids"])
    assert prompt.index("Be brief") < prompt.index('{"name": "clock", "arguments": {}}') < prompt.index("noon")


def test_a_model_with_no_tool_format_is_told_of_the_tools_and_may_answer(cluster, reference):
    completion = cluster.chat(HELLO, 4, tools=TOOLS)
    assert completion["choices"][0]["message"]["content"]
    assert "The forecast." in reference.tokenizer.decode(completion["prompt_token_ids"])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"tools": TOOLS * 2, "tool_choice": "required"}, "same name"),
        ({"tool_choice": "required"}, "no such function"),
        ({"response_format": held_to({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": held_to({"type": "string", "format": "x"})}, "response_format: failed .* Unknown format"),
        ({"response_format": held_to({"$ref": "#/nowhere"})}, "response_format"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({"web_search_options": {}}, "web_search_options: this parameter is not supported"),
        ({"priority": 0.5}, "priority"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 2}, "best_of"),
        ({"prompt": "a", "echo": True, "logprobs": 0}, "logprobs of the prompt"),
        ({"prompt": [10**6]}, "ids below"),
        ({"prompt": ""}, "needs tokens"),
        ({"prompt": ["a", "b"], "n": 65}, "128 choices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused(cluster, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        if "prompt" in fields:
            cluster.openai.completions.create(model=cluster.model, **fields)
        else:
            cluster.openai.chat.completions.create(model=cluster.model, messages=HELLO, extra_body=fields)
