"""What agents send, against the templates that models are published with."""

import json
from dataclasses import replace

import pytest

from router.errors import RequestError
from router.prompt.reasoning import REASONING_FORMATS
from router.prompt.tools.formats import TOOL_FORMATS
from router.request import ChatMessage, Rendering, Tool, ToolCall
from router.settings import ReasoningParser, ToolCallParser
from support.templates import PUBLISHED, load, published
from support.tools import CITY

WEATHER = Tool("weather", "The forecast.", CITY, False)
FORMATS = {
    "qwen3": ("hermes", "qwen3"),
    "qwen3_vl": ("hermes", None),
    "qwen3_5_think": ("qwen3_xml", "qwen3"),
    "llama3_1": ("llama3_json", None),
    "mistral_medium_3_5": ("mistral", "mistral"),
    "gemma4_v9": ("gemma4", "gemma4"),
    "gemma3": ("hermes", None),
}
OTHERS = [pytest.param(name, marks=pytest.mark.slow) for name in PUBLISHED if name not in FORMATS]
CALLS = [ToolCall("weather", json.dumps({"city": city}), f"call_{city}") for city in ("Oslo", "Bergen")]
AGENT = [
    ChatMessage("system", ["Be brief", "Be kind"]),
    ChatMessage("system", ["Use metres"]),
    ChatMessage("user", ["Hello there"]),
    ChatMessage("user", ["Will it rain", "or snow"]),
    ChatMessage("assistant", ["Let me look"], CALLS),
    ChatMessage("tool", ["Sunny spells"], tool_call_id="call_Bergen"),
    ChatMessage("tool", ["Heavy sleet", "all day"], tool_call_id="call_Oslo"),
    ChatMessage("assistant", ["It varies"]),
    ChatMessage("system", ["Answer in Norwegian"]),
    ChatMessage("user", ["And tomorrow"]),
]


def test_every_format_has_a_flag():
    assert {*ToolCallParser} == {"auto", *TOOL_FORMATS}
    assert {*ReasoningParser} == {"auto", "none", *REASONING_FORMATS}


@pytest.mark.parametrize("name", FORMATS)
def test_the_template_tells_how_the_model_calls_and_reasons(tiny_vlm, name):
    (_, template), (tools, reasoning) = load(tiny_vlm, published(name)), FORMATS[name]
    assert (template.tool_format, template.reasoning_format) == (TOOL_FORMATS[tools], REASONING_FORMATS.get(reasoning))


def test_a_flag_goes_before_the_template(tiny_vlm):
    tokenizer, template = load(tiny_vlm, published("qwen3"), tools="mistral", reasoning="none")
    assert (template.tool_format, template.reasoning_format) == (TOOL_FORMATS["mistral"], None)
    tokenizer, template = load(tiny_vlm, published("gemma3"), tools="mistral")
    assert "[TOOL_CALLS]NAME[ARGS]" in tokenizer.decode(template.render(AGENT, [], [WEATHER]).token_ids)


@pytest.mark.parametrize("name", [*FORMATS, *OTHERS])
def test_all_that_an_agent_says_reaches_the_model(tiny_vlm, name):
    said = [*(part for message in AGENT for part in message.parts), "Oslo", "Bergen"]
    for has_media in (False, True):
        tokenizer, template = load(tiny_vlm, published(name), has_media)
        for tools in ([], [WEATHER]):
            prompt = tokenizer.decode(template.render(AGENT, [], tools).token_ids)
            assert [each for each in said if each not in prompt] == []
            assert ("The forecast." in prompt) == bool(tools) and "'type': 'text'" not in prompt


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "gemma3"])
def test_a_conversation_that_the_template_takes_is_rendered_as_the_reference_does(tiny_vlm, name):
    tokenizer, template = load(tiny_vlm, published(name))
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    plain = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Rain?"}]
    plain += [{"role": "assistant", "content": "", "tool_calls": [call], "reasoning_content": "Look it up"}]
    plain += [{"role": "tool", "content": "Sleet", "tool_call_id": "a"}]
    messages = [ChatMessage(each["role"], [each["content"]], tool_call_id="call_Oslo") for each in plain]
    messages[2] = replace(messages[2], tool_calls=CALLS[:1], reasoning="Look it up")
    options = {"tools": [WEATHER.description_for_model], "add_generation_prompt": True, "enable_thinking": False}
    ids = template.render(messages, [], [WEATHER], Rendering(variables={"enable_thinking": False})).token_ids
    assert ids == tokenizer.apply_chat_template(plain, **options)["input_ids"]


def test_control_tokens_in_tools_calls_and_reasoning_stay_text(tiny_vlm):
    (tokenizer, template), typed = load(tiny_vlm, published("qwen3")), "<end_of_utterance>"
    call = ToolCall("f", json.dumps({typed: typed}))
    messages = [ChatMessage("user", ["?"]), ChatMessage("assistant", [""], [call], typed), ChatMessage("tool", [typed])]
    ids = template.render(messages, [], [Tool("f", typed, None, False)]).token_ids
    assert tokenizer.decode(ids).count(typed) == 5 and tokenizer.convert_tokens_to_ids(typed) not in ids


@pytest.mark.parametrize("value", ["<image>", "<IMAGE>", ["<im", "age>"], {"<image>": 1}], ids=str)
def test_a_template_variable_cannot_write_a_control_token(tiny_vlm, value):
    tokenizer, template = load(tiny_vlm, "{{ messages[0].content }}{{ mode | join | lower }}")
    ids = template.render([ChatMessage("user", ["a"])], [], rendering=Rendering(variables={"mode": value})).token_ids
    assert tokenizer.decode(ids) == "a<image>" and tokenizer.convert_tokens_to_ids("<image>") not in ids


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "tools", "eos_token", "raise_exception"])
def test_a_template_variable_cannot_replace_the_template_or_what_it_is_given(tiny_vlm, name):
    with pytest.raises(RequestError, match=f"chat_template_kwargs: {name} cannot"):
        load(tiny_vlm, published("qwen3"))[1].check(Rendering(variables={name: "x"}))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("arguments", ['{"city": "Os', "[]", "null"])
def test_a_chat_goes_on_after_a_broken_call(tiny_vlm, name, arguments):
    tokenizer, template = load(tiny_vlm, published(name))
    broken = ChatMessage("assistant", [""], [ToolCall("weather", arguments, "c")])
    messages = [AGENT[2], broken, ChatMessage("tool", ["Try again"], tool_call_id="c")]
    assert "Try again" in tokenizer.decode(template.render(messages, [], [WEATHER]).token_ids)
