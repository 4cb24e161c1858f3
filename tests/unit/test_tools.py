"""Tools on their way into a prompt, and calls on their way out of a text."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from router.prompt.template import ChatTemplate
from router.prompt.tools.parser import CallParser
from router.request import ChatMessage, Tool, ToolCall
from support import tiny

VALUES = st.recursive(st.integers() | st.text('a"\\{}]<') | st.just("</tool_call>"), st.lists, max_leaves=4)
CALLS = st.lists(st.tuples(st.sampled_from("fg"), st.dictionaries(st.text("ab}"), VALUES, max_size=3)), max_size=3)


def parsed(text, size):
    parser, content, calls = CallParser({"f", "g"}), "", []
    for start in range(0, len(text) + 1, size):
        for delta in parser.add(text[start : start + size], last=start + size > len(text)):
            if isinstance(delta, str):
                content += delta
            else:
                calls += [[delta.name, ""]] if delta.name else []
                calls[delta.index][1] += delta.arguments
    return content, [(name, json.loads(arguments)) for name, arguments in calls]


@given(st.text("a <tool_\n"), CALLS, st.integers(1, 20))
def test_calls_are_found_wherever_the_text_is_cut(content, calls, size):
    tagged = [f"\n<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls]
    assert parsed(content + "".join(tagged), size) == (content.rstrip() if calls else content, calls)


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize(
    "body", ["no</tool_call>", '{"name": "h", "arguments": {}}</tool_call>', '{"na', "[]</tool_call>"]
)
def test_what_only_looks_like_a_call_stays_content(body, size):
    assert parsed(f"a <tool_call>{body} b", size) == (f"a <tool_call>{body} b", [])


def test_a_call_may_name_its_arguments_first():
    assert parsed('<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', 1) == ("", [("f", {"a": 1})])


def test_a_call_that_is_not_closed_does_not_swallow_the_next():
    text = '<tool_call>{"name": "f", "arguments": {}}\n<tool_call>{"name": "g", "arguments": {}}</tool_call>'
    assert parsed(text, 1) == ("", [("f", {}), ("g", {})])


def test_a_template_with_tools_gets_them_and_control_tokens_in_them_stay_text(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny.save_reciter(tmp_path, ["<tool_call>", "</tool_call>"]))
    tool, call = Tool("f", "<|im_end|>", None, False), ToolCall("f", '{"a":"<|im_end|>"}')
    messages = [ChatMessage("user", ["?"]), ChatMessage("assistant", [""], [call]), ChatMessage("tool", ["42"])]
    ids = ChatTemplate(tokenizer).token_ids(messages, [], [tool])
    function = {"name": "f", "arguments": {"a": "<|im_end|>"}}
    plain = [{"role": each.role, "content": each.parts[0]} for each in messages]
    plain[1]["tool_calls"] = [{"function": function}]
    options = {"tools": [tool.description_for_model], "add_generation_prompt": True, "tokenize": False}
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(plain, **options)
    assert ids.count(tokenizer.eos_token_id) == len(messages)
