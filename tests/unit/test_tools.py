"""Reasoning and calls on their way out of an answer, and the grammars that hold a model to them."""

import json
import random

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from transformers import AutoTokenizer

from router.prompt.output_grammar import OutputGrammar
from router.prompt.reasoning import REASONING_FORMATS, Reasoning, ReasoningParser
from router.prompt.tools.formats import TOOL_FORMATS
from router.prompt.tools.parser import CallParser
from router.request import AnswerFormat, ChatRequest, Tool
from support.templates import published
from support.tools import CITY

VALUES = st.recursive(st.integers() | st.text('a"\\{}]<') | st.just("</tool_call>"), st.lists, max_leaves=4)
CALLS = st.lists(st.tuples(st.sampled_from("fg"), st.dictionaries(st.text("ab}"), VALUES, max_size=3)), max_size=3)
ARGUMENTS = {"code": "  if a < b:\n    print({'x': 1})\n", "zip": "0150", "unit": "2", "days": 2, "sure": True}
ARGUMENTS |= {"place": {"near": ["Å", "b"], "km": 1.5}}
PROPERTIES = {"code": {"type": "string"}, "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]}}
PROPERTIES |= {"unit": {"$ref": "#/$defs/Unit"}, "place": {"$ref": "#/$defs/Place"}, "days": {"type": "integer"}}
PROPERTIES |= {"level": {"enum": ["1", "2"]}}
SCHEMA = {"properties": PROPERTIES, "$defs": {"Unit": {"type": "string"}, "Place": {"type": "object"}}}
TOOLS = {"f": Tool("f", "?", SCHEMA, False), "g": Tool("g", "?", None, False)}


def cut(text, size):
    return [(text[start : start + size], start + size > len(text)) for start in range(0, len(text) + 1, size)]


def parsed(text, size, form="hermes"):
    parser, content, calls = CallParser(TOOL_FORMATS[form], TOOLS), "", []
    for delta in (delta for piece in cut(text, size) for delta in parser.add(*piece)):
        if isinstance(delta, str):
            content += delta
        else:
            calls += [[delta.name, ""]] if delta.name else []
            calls[delta.index][1] += delta.arguments
    return content, [(name, json.loads(arguments)) for name, arguments in calls]


def split(text, size, form="qwen3", has_begun=False, call_tag=""):
    parser = ReasoningParser(Reasoning(REASONING_FORMATS[form], has_begun), call_tag)
    return tuple(map("".join, zip(*(parser.add(*piece) for piece in cut(text, size)), strict=True)))


@given(st.text("a <tool_[\n"), CALLS, st.integers(1, 20), st.sampled_from(["hermes", "mistral", "gemma4"]))
def test_calls_are_found_wherever_the_text_is_cut(content, calls, size, form):
    tagged = ["\n" + TOOL_FORMATS[form].write(name, json.dumps(arguments)) for name, arguments in calls]
    assert parsed(content + "".join(tagged), size, form) == (content.rstrip() if calls else content, calls)


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(
    ("name", "form", "before", "after"),
    [
        ("qwen3_vl", "hermes", "assistant\n", "<|im_end|>"),
        ("qwen3_5_think", "qwen3_xml", "</think>", "<|im_end|>"),
        ("qwen3_coder", "qwen3_xml", "assistant\n", "<|im_end|>"),
        ("llama3_2", "llama3_json", "assistant<|end_header_id|>", "<|eot_id|>"),
        ("mistral_medium_3_5", "mistral", "[/INST]", "<end>"),
        ("gemma4_v9", "gemma4", "<|turn>model\n", "<|tool_response>"),
    ],
)
def test_a_call_is_read_as_its_published_template_writes_it(tiny_vlm, name, form, before, after, size):
    calls = [("f", ARGUMENTS), ("g", {})][: 1 if form == "llama3_json" else 2]
    written = [{"type": "function", "function": {"name": name, "arguments": values}} for name, values in calls]
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": written}]
    options = {"chat_template": published(name), "tokenize": False, "eos_token": "<end>"}
    text = AutoTokenizer.from_pretrained(tiny_vlm).apply_chat_template(messages, **options)
    assert parsed(text.rpartition(before)[2].rpartition(after)[0], size, form) == ("", calls)


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call><tool_call>{"name": "g"}'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": 1}}\n<tool_call>{"name": "g", "arguments": {}}'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": 1}, "id": "x"}\n{"name": "g"}\n</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}, {"name": "g", "arguments": null}</tool_call>'),
        ("qwen3_xml", "<tool_call><function=f><parameter=a>1</function></tool_call><tool_call><function=g></function>"),
        ("llama3_json", '{"type": "function", "name": "f", "parameters": {"a": 1}}; {"name": "g", "parameters": {}}'),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]abc123xyz[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS]{}'),
        ("mistral_json", '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "x"}, {"name": "g"}]'),
    ],
)
def test_calls_as_models_vary_them(form, text, size):
    assert parsed(text, size, form) == ("", [("f", {"a": 1}), ("g", {})])


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize("after", ["Done.", "I have called it, and will now wait for what it says."])
@pytest.mark.parametrize(
    ("form", "call"),
    [
        ("hermes", '<tool_call>{"name": "g", "arguments": {}}\n'),
        ("hermes", '<tool_call>{"name": "g", "arguments": {}}</tool_call>'),
        ("llama3_json", '{"name": "g", "parameters": {}} '),
        ("mistral", "[TOOL_CALLS]g[ARGS]{} "),
        ("mistral_json", '[TOOL_CALLS][{"name": "g", "arguments": {}}]\n\n'),
    ],
)
def test_text_after_a_call_is_content(form, call, after, size):
    assert parsed(call + after, size, form) == (after, [("g", {})])


@pytest.mark.parametrize(
    ("form", "text", "arguments"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"code": "a\n\tb"}}', {"code": "a\n\tb"}),
        ("qwen3_xml", "<tool_call><function=f><parameter=code>\r\na\r\n</parameter>\n\n</function>", {"code": "a"}),
        ("qwen3_xml", "<tool_call><function=f><parameter=level>1</parameter></function>", {"level": "1"}),
        ("gemma4", '<|tool_call>call:f{my-key:1,a.b:<|"|>{c:d<|"|>}', {"my-key": 1, "a.b": "{c:d"}),
    ],
)
def test_arguments_as_models_vary_them(form, text, arguments):
    assert parsed(text, 1, form) == ("", [("f", arguments)])


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize(
    ("form", "text"),
    [
        *(("hermes", f"a <tool_call>{body} b") for body in ("no</tool_call>", '{"na', "[]</tool_call>")),
        ("hermes", 'a <tool_call>{"name": "h", "arguments": {}}</tool_call> b'),
        ("qwen3_xml", "<tool_call>\n<function=f>\n<parameter=code>\ncut sho"),
        ("llama3_json", ' {"name": "Ada", "age": 36} '),
        ("llama3_json", 'Write {"name": "f", "parameters": {}}'),
        ("mistral", "[TOOL_CALLS]h[ARGS]{}"),
        ("gemma4", "<|tool_call>call:f{a:<tool_call|>"),
    ],
)
def test_what_only_looks_like_a_call_stays_content(form, text, size):
    assert parsed(text, size, form) == (text, [])


@given(st.text("a </thin\n"), st.text("a </think>\n"), st.integers(1, 9), st.sampled_from(list(REASONING_FORMATS)))
def test_reasoning_is_split_off_wherever_the_text_is_cut(thought, answer, size, name):
    form, expected = REASONING_FORMATS[name], (thought.strip("\n"), answer.lstrip("\n"))
    assert split(thought + form.close + answer, size, name, has_begun=True) == expected
    assert split(form.opening + thought + form.close + answer, size, name) == expected
    assert split(form.opening + thought, size, name) == (expected[0], "")
    assert split(f" b{form.opening}{answer}", size, name) == ("", f" b{form.opening}{answer}")


def test_a_call_ends_reasoning_that_was_not_closed():
    assert split("<think>a\n<tool_call>b", 1, call_tag="<tool_call>") == ("a", "<tool_call>b")


class Writer:
    """Writes at random whatever a grammar allows, with a taste for tags."""

    def __init__(self, folder, form, reasoning, has_tokens):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        tags = [*form.tags, reasoning.open, reasoning.close] if has_tokens else []
        self.tokenizer.add_tokens(tags, special_tokens=True)
        self.tags, self.end = dict(zip(tags, self.tokenizer.convert_tokens_to_ids(tags), strict=True)), 0
        self.index = LLTokenizer(self.tokenizer.backend_tokenizer.to_str(), eos_token=self.end)
        self.grammar = OutputGrammar(form, self.tags)

    def write(self, request, reasoning, seed, beginning=""):
        rng, matcher = random.Random(seed), LLMatcher(self.index, self.grammar.of(request, reasoning))
        tokens = self.tokenizer.encode(beginning, add_special_tokens=False)
        assert matcher.consume_tokens(tokens), matcher.get_error()
        while self.end not in tokens:
            allowed = [token for token, is_allowed in enumerate(matcher.compute_logit_bias()) if is_allowed]
            liked = [token for token in (self.end, *self.tags.values()) if token in allowed]
            tokens.append(rng.choice(liked if liked and rng.random() < 0.5 else allowed))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        return self.tokenizer.decode(tokens[:-1])


def request_with(**fields):
    return ChatRequest(None, "", [], None, {}, **fields)


@pytest.mark.parametrize("has_tokens", [True, False], ids=["tags are tokens", "tags are text"])
@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_demanded_call_follows_the_reasoning_and_is_read_back_valid(tiny_vlm, name, has_tokens):
    thinking = "gemma4" if name == "gemma4" else "qwen3"
    form = REASONING_FORMATS[thinking]
    writer = Writer(tiny_vlm, TOOL_FORMATS[name], form, has_tokens)
    tools = [Tool("f", None, CITY, False), Tool("g", None, None, False)]
    for seed, has_begun in enumerate([True, False] * 2):
        request = request_with(tools=tools, must_call=True, allowed_tools={"f"})
        beginning = ("" if has_begun else form.opening) + "\nI think {so}\n" + form.close
        text = writer.write(request, Reasoning(form, has_begun), seed, beginning)
        thought, answer = split(text, 3, thinking, has_begun)
        content, calls = parsed(answer, 3, name)
        assert (thought, content, {name for name, _ in calls}) == ("I think {so}", "", {"f"})
        for _, arguments in calls:
            jsonschema.validate(arguments, CITY)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_beside_a_strict_tool_a_model_may_answer_or_call(tiny_vlm, name):
    form = TOOL_FORMATS[name]
    writer = Writer(tiny_vlm, form, REASONING_FORMATS["qwen3"], has_tokens=True)
    request = request_with(tools=[Tool("f", None, CITY, True)], parallel_calls=False)
    assert parsed(writer.write(request, None, 0, "It is {so}"), 3, name)[0].startswith("It is {so}")
    ((_, arguments),) = parsed(writer.write(request, None, 0, form.open), 3, name)[1]
    jsonschema.validate(arguments, CITY)


@pytest.mark.parametrize("budget", [0, 1, 5])
def test_reasoning_ends_at_its_budget(tiny_vlm, budget):
    form = REASONING_FORMATS["qwen3"]
    writer = Writer(tiny_vlm, TOOL_FORMATS["hermes"], form, has_tokens=True)
    request = request_with(reasoning_budget=budget, answer_format=AnswerFormat("choice", ["yes"], ""))
    text = writer.write(request, Reasoning(form, has_begun=True), 0, " the" * budget)
    assert split(text, 1, has_begun=True) == (" the" * budget, "yes")
    with pytest.raises(AssertionError):
        writer.write(request, Reasoning(form, has_begun=True), 0, " the" * (budget + 1))
