"""The fields that vLLM's users send, and those that OpenAI's client and agent frameworks add."""

import base64
import re

import pytest

from support import tiny
from support.media import data_url, image_part, picture, saved, user
from support.tools import TOOLS

HELLO = user("Hello")
only_torch = pytest.mark.parametrize("engine", ["torch"], indirect=True)


def choice(cluster, *arguments, **fields):
    return cluster.chat(*arguments, **fields)["choices"][0]


def prompt(cluster, reference, messages, **fields):
    return reference.tokenizer.decode(cluster.chat(messages, 1, **fields)["prompt_token_ids"])


def forced(reference, *pieces):
    """Fields with which the model writes these tokens in turn."""
    ids = reference.tokenizer.convert_tokens_to_ids(list(pieces))
    return {"structured_outputs": {"grammar": "start: " + " ".join(f"<[{id_}]>" for id_ in ids)}}


def test_min_tokens_holds_back_every_kind_of_stop(cluster, reference):
    eager = {"logit_bias": {tiny.EOS: 100}}
    completion = cluster.chat(HELLO, 9, min_tokens=5, **eager)
    reference.check(completion, HELLO, 9, min_new_tokens=5, sequence_bias=[[[tiny.EOS], 100.0]])
    assert len(completion["choices"][0]["token_ids"]) == 6
    the = reference.tokenizer.convert_tokens_to_ids("Ġthe")
    assert cluster.tokens(HELLO, 9, min_tokens=2, stop_token_ids=[the], logit_bias={the: 100})[2:] == [the]
    assert (
        choice(cluster, HELLO, 9, min_tokens=2, stop="the", logit_bias={the: 100})["message"]["content"] == " the the "
    )


def test_stop_tokens_and_strings_are_named_and_may_be_kept(cluster, reference):
    fields, last = forced(reference, "Ġthe", "Ġand", "Ġof"), reference.tokenizer.convert_tokens_to_ids("Ġand")

    def ending(**stop):
        answer = choice(cluster, HELLO, 3, **fields, **stop)
        return answer["message"]["content"], answer["finish_reason"], answer.get("stop_reason")

    assert ending() == (" the and of", "length", None)
    assert ending(stop_token_ids=[last]) == (" the", "stop", last)
    assert ending(stop_token_ids=[last], include_stop_str_in_output=True) == (" the and", "stop", last)
    assert ending(stop="e an", include_stop_str_in_output=True) == (" the an", "stop", "e an")
    assert cluster.tokens(HELLO, stop_token_ids=[last], ignore_eos=True, logit_bias={last: 100}) == [last]


@only_torch
def test_special_tokens_may_be_kept_and_may_be_stop_strings(cluster, reference):
    fields = forced(reference, "Ġthe", "<row_1_col_1>", "Ġand", "<row_1_col_2>") | {"stop": "<row_1_col_2>"}
    assert choice(cluster, HELLO, 9, **fields)["message"]["content"] == " the and"
    assert (
        choice(cluster, HELLO, 9, **fields, skip_special_tokens=False)["message"]["content"] == " the<row_1_col_1> and"
    )
    with cluster.stream(HELLO, 9, **fields, skip_special_tokens=False, return_token_ids=False) as chunks:
        assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == " the<row_1_col_1> and"


def test_min_p_allowed_tokens_and_bad_words(cluster, reference):
    greedy = cluster.tokens(HELLO)
    assert cluster.tokens(HELLO, temperature=2, min_p=1) == greedy != cluster.tokens(HELLO, temperature=2, min_p=0)
    assert set(cluster.tokens(HELLO, 40, temperature=50, allowed_token_ids=[70, 71])) == {70, 71}
    allowed = {"allowed_token_ids": reference.tokenizer.convert_tokens_to_ids(["Ġthe", "Ġand", "Ġof"])}
    text = choice(cluster, HELLO, 60, temperature=50, bad_words=["of", "and and"], **allowed)["message"]["content"]
    assert " the the" in text and " and" in text and " of" not in text and "and and" not in text


def test_the_new_fields_give_the_same_answer_across_preemption(cluster):
    fields = {"temperature": 1, "seed": 3, "min_p": 0.01, "min_tokens": 400, "bad_words": ["the", "a b"]}
    fields |= {"stop_token_ids": list(range(100, 600))}
    alone, before = cluster.chat(HELLO, 500, **fields)["choices"], cluster.count("decode", "preemptions")
    assert 400 < len(alone[0]["token_ids"]) < 500
    assert [each["choices"] for each in cluster.chat_at_once([HELLO] * 8, 500, **fields)] == [alone] * 8
    cluster.settle()
    assert cluster.count("decode", "preemptions") > before


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"json": {"type": "boolean"}}, "true|false"),
        ({"json": '{"enum": [12]}'}, "12"),
        ({"regex": r"\d{3}/[a-c]\.x"}, r"[0-9]{3}/[a-c]\.x"),
        ({"choice": ['a "b"', "naïve\n😀"]}, 'a "b"|naïve\n😀'),
        ({"grammar": 'root ::= "SELECT " column\ncolumn ::= "a" | [0-9]'}, "SELECT [a0-9]"),
        ({"grammar": 'start: "(" DIGIT ")"\nDIGIT: /[0-9]/'}, r"\([0-9]\)"),
    ],
    ids=["json", "json as text", "regex", "choice", "GBNF", "Lark"],
)
def test_structured_outputs(cluster, constraint, pattern):
    for each in cluster.chat(HELLO, 40, structured_outputs=constraint, temperature=1, n=2, min_tokens=30)["choices"]:
        assert re.fullmatch(pattern, each["message"]["content"]) and each["finish_reason"] == "stop"


@only_torch
def test_a_final_message_is_continued(cluster, reference):
    messages = [*HELLO, {"role": "assistant", "content": "Good mor"}]
    continued = prompt(cluster, reference, messages, continue_final_message=True, add_generation_prompt=False)
    assert continued.endswith("Hello<end_of_utterance>\nAssistant: Good mor")
    assert prompt(cluster, reference, messages, continue_final_message=True) == continued
    assert prompt(cluster, reference, messages, add_generation_prompt=False) == continued + "<end_of_utterance>\n"


@only_torch
def test_a_long_prompt_is_cut_only_if_the_client_asks(cluster, reference):
    long = user("a " * 3000 + "end")
    assert "This model's maximum context length is 2048 tokens" in cluster.post(long).json()["error"]["message"]
    assert prompt(cluster, reference, long, truncate_prompt_tokens=8).endswith(" end<end_of_utterance>\nAssistant:")
    assert prompt(cluster, reference, long, truncate_prompt_tokens=1, truncation_side="right") == "<|im_start|>"
    assert cluster.chat(long, 8, truncate_prompt_tokens=-1)["usage"]["prompt_tokens"] == tiny.CONTEXT - 8


@only_torch
def test_what_cannot_change_the_answer_is_accepted(cluster):
    part = image_part(data_url(saved(picture(60))))
    expected = cluster.chat(user(part, "Hi"))
    fields = {"min_p": 0, "min_tokens": 0, "stop_token_ids": [], "bad_words": [], "use_beam_search": False}
    fields |= {"length_penalty": 1.0, "echo": False, "priority": 0, "spaces_between_special_tokens": False}
    fields |= {"reasoning_effort": "low", "verbosity": "low", "chat_template_kwargs": {"enable_thinking": False}}
    fields |= {"prediction": {"type": "content", "content": "a"}, "prompt_cache_options": {"ttl": "30m"}}
    fields |= {"thinking_token_budget": 3, "model": None, "request_id": "mine-1"}
    part["image_url"] |= {"detail": "original", "format": "image/png"}
    response = cluster.post(user(part, {"type": "text", "text": "Hi", "cache_control": {}}), **fields)
    assert response.json()["choices"] == expected["choices"]
    assert (response.json()["id"], response.headers["x-request-id"]) == ("chatcmpl-mine-1", "mine-1")
    assert expected["system_fingerprint"] == cluster.http.get("/v1/fleet").json()["models"][0]["revision"]


@only_torch
def test_a_number_is_a_priority(cluster):
    for number, name in ((-5, "interactive"), (0, "normal"), (7, "background")):
        before = cluster.metric("time_to_first_token_seconds_count", priority=name)
        cluster.chat(HELLO, 1, priority=number)
        assert cluster.metric("time_to_first_token_seconds_count", priority=name) == before + 1


@only_torch
def test_refusals_and_text_files_reach_the_model(cluster, reference):
    data = base64.b64encode("å,b\r\n1,2".encode("utf-8-sig")).decode()
    files = [{"file_data": f"data:text/csv;charset=utf-8;base64,{data}"}, {"file_data": data, "filename": "t.csv"}]
    files += [{"file_data": f"data:application/octet-stream;base64,{data}", "filename": "t.md"}]
    messages = user(*({"type": "file", "file": file} for file in files))
    messages += [{"role": "assistant", "content": [{"type": "refusal", "refusal": "I will not"}]}, *HELLO]
    messages += [{"role": "assistant", "content": None, "refusal": "Nor now"}, *HELLO]
    text = prompt(cluster, reference, messages)
    assert "\nå,b\n1,2\n\n\nt.csv:\nå,b\n1,2\n\n\nt.md:\nå,b\n1,2\n\n<" in text
    assert "I will not" in text and "Nor now" in text


@only_torch
def test_vllms_other_spellings_of_parts_give_the_same_prompt(cluster, reference):
    (image,) = user(picture(60))[0]["content"]
    parts = [
        "One",
        {"type": "input_image", "image_url": image["image_url"]["url"]},
        {"type": "input_text", "text": "2"},
    ]
    reply = [{"type": "thinking", "thinking": "Hm"}, {"type": "output_text", "text": "Yes"}]
    other = [{"role": "user", "content": parts}, {"role": "assistant", "content": reply}, *HELLO]
    usual = [*user("One", image, "2"), {"role": "assistant", "content": "Yes", "reasoning": "Hm"}, *HELLO]
    assert prompt(cluster, reference, other) == prompt(cluster, reference, usual)


@only_torch
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"use_beam_search": True}, "use_beam_search: this parameter is not supported"),
        ({"prompt_logprobs": 1}, "prompt_logprobs: this parameter is not supported"),
        ({"chat_template": "x"}, "chat_template: this parameter is not supported"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs: chat_template cannot"),
        ({"documents": [{"text": "x"}]}, "documents: the model's chat template has no place"),
        ({"min_tokens": 17}, "min_tokens: the answer may have at most 16"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids: token ids must be below"),
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids: token ids must be below"),
        ({"allowed_token_ids": [5], "structured_outputs": {"regex": "a"}}, "allowed_token_ids: it cannot be"),
        ({"bad_words": [" "]}, "bad_words: one of them is blank"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex: "),
        ({"structured_outputs": {"regex": "("}}, "unclosed group"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "function_call: it is not supported"),
        ({"structured_outputs": {"grammar": "root ::= ("}}, "structured_outputs.grammar: "),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "cannot be combined with structured_outputs.regex"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag: this parameter is not supported"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot be combined"),
        ({"truncate_prompt_tokens": 5, "messages": user(picture(60))}, "with media cannot be cut"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "no such function"),
        ({"messages": user({"type": "file", "file": {"file_id": "file-1"}})}, "stores no files"),
        ({"messages": user({"type": "file", "file": {"file_data": "data:text/plain;base64,/w=="}})}, "must be UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_rest_is_refused_by_name(cluster, fields, cause):
    response = cluster.http.post("/v1/chat/completions", json=cluster.body(HELLO) | fields)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


@only_torch
def test_tokenize_and_detokenize(cluster, reference):
    def post(path, **body):
        return cluster.http.post(path, json=body).raise_for_status().json()

    text = "<|im_start|>naïve 😀 " * 500
    tokens = reference.tokenizer.encode(text)
    assert post("/tokenize", prompt=text, return_token_strs=True) == {
        "count": len(tokens),
        "max_model_len": tiny.CONTEXT,
        "tokens": tokens,
        "token_strs": reference.tokenizer.convert_ids_to_tokens(tokens),
    }
    assert post("/detokenize", model=cluster.model, tokens=tokens) == {"prompt": text}
    chat = {"messages": user(picture(60), "Hi"), "tools": TOOLS}
    assert post("/tokenize", **chat)["tokens"] == cluster.chat(**chat)["prompt_token_ids"]
    assert cluster.http.post("/detokenize", json={"tokens": [10**6]}).status_code == 400
    assert cluster.openai.models.list().data[0].max_model_len == tiny.CONTEXT


@only_torch
@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("/chat/completions", "Did you mean /v1/chat/completions?"),
        ("/v1/v1/messages", "Did you mean /v1/messages?"),
        ("/v1/tokenize", "Did you mean /tokenize?"),
        ("/v1/responses/resp_1", "keeps no responses"),
        ("/v1/embeddings", "/docs lists the routes"),
    ],
)
def test_an_unknown_route_names_itself_and_the_likely_one(cluster, path, hint):
    response = cluster.http.post(path, json={})
    assert response.status_code == 404 and path in response.text and hint in response.text
