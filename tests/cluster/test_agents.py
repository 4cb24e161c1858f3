"""A model that thinks and calls tools, through the official clients of three APIs."""

import base64
import json
import os
import signal

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from common.rpc.address import reserve_port
from support import tools
from support.cluster import ALWAYS_HAND_OFF, Cluster, frozen
from support.media import data_url, picture, saved, user
from support.tools import ANSWER, ARGUMENTS, CITY, REMARK, THOUGHT, TOOLS, calls, held_to, streamed

HELLO = [{"role": "user", "content": "Will it rain?"}]
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
CLIENT_TOOLS = [{"name": "weather", "input_schema": CITY, "cache_control": {"type": "ephemeral"}}]
only_torch = pytest.mark.parametrize("engine", ["torch"], indirect=True)


class Trip(pydantic.BaseModel):
    sure: bool


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with Cluster(tools.save_agent(tmp_path_factory.mktemp("agent")), api_key="key") as cluster:
        cluster.start_roles([("prefill", "--device", "cpu"), ("decode", "--device", "cpu")], "--api-key", "key")
        yield cluster


def claude(cluster, api_key="key"):
    return anthropic.Anthropic(base_url=cluster.url, api_key=api_key, max_retries=0).messages


def test_a_chat_has_reasoning_content_and_calls_apart(agent):
    request = {"model": agent.model, "messages": HELLO, "tools": TOOLS, "temperature": 0}
    whole = agent.openai.chat.completions.create(**request)
    for (choice,) in (whole.choices, streamed(agent, **request, stop='city":').choices):
        message = choice.message
        assert (message.reasoning, message.content, choice.finish_reason) == (THOUGHT, REMARK, "tool_calls")
        assert calls(message) == [("weather", ARGUMENTS)]
    assert whole.usage.completion_tokens_details.reasoning_tokens == len(tools.THINKING)
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}
    request["messages"] = [*HELLO, whole.choices[0].message, result]
    assert agent.openai.chat.completions.create(**request).choices[0].message.content == ANSWER


def test_a_chat_may_stop_early_hide_its_reasoning_or_leave_calls_as_text(agent):
    def message(max_tokens=50, **fields):
        return agent.chat(HELLO, max_tokens, **{"tools": TOOLS} | fields)["choices"][0]["message"]

    assert message(stop="look") == {"role": "assistant", "reasoning": THOUGHT, "content": "I will "}
    assert message(2) == {"role": "assistant", "reasoning": "Which city?", "content": ""}
    assert "reasoning" not in message(include_reasoning=False)
    hidden = agent.chat(HELLO, 50, include_reasoning=False, logprobs=True, return_token_ids=True)["choices"][0]
    assert hidden["message"]["content"] and not hidden["logprobs"] and "token_ids" not in hidden
    for other in ({"tool_choice": "none"}, {"tools": TOOLS[1:]}):
        assert message(**other) == {
            "role": "assistant",
            "reasoning": THOUGHT,
            "content": "".join(tools.CALLING).lstrip(),
        }
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert "reasoning" not in message(**off) and message(**off)["content"].lstrip() == REMARK
    text = agent.openai.completions.create(model=agent.model, prompt="Hi", temperature=0).choices[0].text
    assert text == "".join(tools.THINKING + tools.CALLING)


def test_a_schema_or_a_demanded_call_applies_after_the_reasoning(agent):
    def message(**fields):
        request = {"model": agent.model, "messages": HELLO, "temperature": 0, "max_tokens": 200}
        return agent.openai.chat.completions.create(**request, **fields).choices[0].message

    held = message(response_format=held_to(CITY))
    assert held.reasoning == THOUGHT
    jsonschema.validate(json.loads(held.content), CITY)
    clock = {"type": "function", "function": {"name": "clock"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [clock]}}
    for choice in (clock, allowed):
        called = message(tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
        assert (called.reasoning, called.content, calls(called)) == (THOUGHT, None, [("clock", {})])
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    ((_, arguments),) = calls(message(tools=strict, parallel_tool_calls=False))
    jsonschema.validate(arguments, CITY)
    cut = message(tools=TOOLS, extra_body={"thinking_token_budget": 0})
    assert (getattr(cut, "reasoning", None), cut.content, calls(cut)) == (None, REMARK, [("weather", ARGUMENTS)])


def test_a_response_and_its_events_have_openais_shapes(agent):
    request = {"model": agent.model, "input": "Will it rain?", "tools": FLAT_TOOLS, "temperature": 0}
    whole = Response.model_validate(agent.http.post("/v1/responses", json=request).json())
    with agent.http.stream("POST", "/v1/responses", json=request | {"stream": True}) as reply:
        lines = [line.partition(": ")[2] for line in reply.iter_lines() if line]
    events = list(map(pydantic.TypeAdapter(ResponseStreamEvent).validate_json, lines[1::2]))
    assert [(event.sequence_number, event.type) for event in events] == list(enumerate(lines[::2]))
    for response in (whole, events[-1].response):
        thought, message, call = response.output
        assert (thought.content[0].text, message.content[0].text, response.status) == (THOUGHT, REMARK, "completed")
        assert (call.name, json.loads(call.arguments)) == ("weather", ARGUMENTS)
        assert response.usage.output_tokens_details.reasoning_tokens == len(tools.THINKING)
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for kind, text in (
        ("reasoning_text", THOUGHT),
        ("output_text", REMARK),
        ("function_call_arguments", call.arguments),
    ):
        assert "".join(event.delta for event in events if event.type == f"response.{kind}.delta") == text
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    with agent.openai.responses.stream(**request | {"input": [*HELLO, *response.output, result]}) as stream:
        assert stream.get_final_response().output_text == ANSWER


def test_a_response_may_follow_a_schema_or_be_cut_short(agent):
    request = {"model": agent.model, "input": HELLO, "temperature": 0}
    assert isinstance(agent.openai.responses.parse(**request, text_format=Trip).output_parsed, Trip)
    cut = agent.openai.responses.create(**request, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "")
    named = agent.openai.responses.create(
        **request, tools=FLAT_TOOLS, tool_choice={"type": "function", "name": "clock"}
    )
    assert (named.output[-1].name, named.output[-1].arguments) == ("clock", "{}")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id: this server keeps no responses"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, r"input\[0\]: this server keeps no responses"),
        ({"input": [{"id": "msg_1"}]}, r"input\[0\]: this server keeps no responses"),
        ({"input": [{"type": "web_search_call"}]}, "web_search_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]}, "stores no files"),
        ({"tools": [{"type": "web_search"}]}, "web_search.* is not supported"),
        ({"background": True}, "background: this parameter is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_needs_state_or_built_in_tools_is_refused(agent, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        agent.openai.responses.create(**{"model": agent.model, "input": "Hi"} | fields)


def test_a_message_has_thinking_text_and_tool_use_whole_and_streamed(agent):
    request = {"model": agent.model, "messages": HELLO, "tools": CLIENT_TOOLS, "max_tokens": 4096}
    request |= {"extra_body": {"temperature": 0}, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    with claude(agent).stream(**request) as stream:
        both = claude(agent).create(**request), stream.get_final_message()
    for message in both:
        thinking, text, use = anthropic.types.Message.model_validate(message.to_dict()).content
        assert (thinking.thinking, text.text, use.name, use.input) == (THOUGHT, REMARK, "weather", ARGUMENTS)
        assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", 11)
    counted = claude(agent).count_tokens(model=agent.model, messages=HELLO, tools=CLIENT_TOOLS)
    assert counted.input_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "rain"}]}
    answer = claude(agent).create(
        **request | {"messages": [*HELLO, {"role": "assistant", "content": message.content}, result]}
    )
    assert ([block.text for block in answer.content], answer.stop_reason) == ([ANSWER], "end_turn")


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_tool_runner_goes_on_without_its_thread(agent, stream):
    @anthropic.beta_tool
    def weather(city: str, days: int) -> str:
        """Get the forecast for a city."""
        return "rain"

    runner = anthropic.Anthropic(base_url=agent.url, api_key="key").beta.messages.tool_runner(
        model=agent.model, messages=HELLO, tools=[weather], max_tokens=99, stream=stream, extra_body={"temperature": 0}
    )
    assert runner.until_done().content[-1].text == ANSWER


def test_a_message_says_why_it_ended_and_may_follow_a_schema(agent):
    request = {"model": agent.model, "messages": HELLO, "max_tokens": 50, "extra_body": {"temperature": 0}}
    stopped = claude(agent).create(**request, stop_sequences=["look"], thinking={"type": "disabled"})
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "\n\nI will ",
        "stop_sequence",
        "look",
    )
    assert claude(agent).create(**request | {"max_tokens": 2}).stop_reason == "max_tokens"
    assert isinstance(claude(agent).parse(**request, output_format=Trip).parsed_output, Trip)
    named = claude(agent).create(**request, tools=CLIENT_TOOLS, tool_choice={"type": "tool", "name": "weather"})
    jsonschema.validate(named.content[-1].input, CITY)


def test_errors_of_the_messages_api_have_anthropics_shape(agent):
    def failure(api_key="key", **fields):
        with pytest.raises(anthropic.APIStatusError) as caught:
            claude(agent, api_key).create(**{"model": agent.model, "messages": HELLO, "max_tokens": 1} | fields)
        error = anthropic.types.ErrorResponse.model_validate(caught.value.body).error
        return caught.value.status_code, error.type, error.message

    assert failure("wrong")[:2] == (401, "authentication_error")
    assert failure(model="claude")[:2] == (404, "not_found_error")
    assert "prompt is too long" in failure(messages=[{"role": "user", "content": "a " * 3000}])[2]
    status, kind, message = failure(tools=[{"type": "web_search_20250305", "name": "web_search"}])
    assert (status, kind) == (400, "invalid_request_error") and "tools[0]" in message


@only_torch
def test_all_three_apis_give_one_answer_to_a_conversation_with_large_media(cluster):
    data = base64.b64encode(saved(picture(70)).ljust(100_000, b"\0")).decode()
    url, arguments = f"data:image/png;base64,{data}", {"data": "a" * 33_000}
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [{"role": "system", "content": "Be brief"}, *user({"type": "file", "file": {"file_data": url}}, "Hi")]
    messages += [{"role": "assistant", "tool_calls": [call]}, {**user(picture(71))[0], "role": "tool"}]
    expected = cluster.chat(messages, 12)
    shot = data_url(saved(picture(71)))

    parts = [{"type": "input_file", "file_data": url}, {"type": "input_text", "text": "Hi"}]
    items = [{"role": "user", "content": parts}, {"type": "function_call", "call_id": "c", **call["function"]}]
    items += [{"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image", "image_url": shot}]}]
    request = {"model": cluster.model, "instructions": "Be brief", "temperature": 0, "max_output_tokens": 12}
    assert (
        cluster.openai.responses.create(**request, input=items).output_text
        == expected["choices"][0]["message"]["content"]
    )

    def image(data):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}

    use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [image(shot.partition(",")[2])]}
    turns = [*user(image(data), "Hi"), {"role": "assistant", "content": [use]}, *user(result)]
    request = {"model": cluster.model, "system": "Be brief", "messages": turns}
    message = claude(cluster).create(**request, max_tokens=12, extra_body={"temperature": 0})
    assert message.content[0].text == expected["choices"][0]["message"]["content"]
    use["input"] = arguments
    assert claude(cluster).count_tokens(**request).input_tokens > 2 * expected["usage"]["prompt_tokens"]


@only_torch
def test_a_final_assistant_turn_is_continued_until_the_context_ends(cluster):
    messages = [*user("a " * 2020), {"role": "assistant", "content": "Good mor"}]
    expected = cluster.chat(messages, None, continue_final_message=True)["choices"][0]["message"]["content"]
    message = claude(cluster).create(
        model=cluster.model, messages=messages, max_tokens=999, extra_body={"temperature": 0}
    )
    assert (message.content[0].text, message.stop_reason) == (expected, "model_context_window_exceeded")


def test_a_stream_that_fails_raises_in_each_client(agent):
    with Cluster(agent.model) as other:
        other.start("decode", "--port", port := reserve_port(), "--device", "cpu")
        other.start_router(
            [agent.node("prefill")["address"], f"127.0.0.1:{port}"], "--node-wait-s", 0, *ALWAYS_HAND_OFF
        )
        with frozen(other.node("decode")):
            response = other.openai.responses.create(model=other.model, input="Hi", temperature=0, stream=True)
            message = claude(other).create(
                model=other.model, messages=HELLO, max_tokens=9, stream=True, extra_body={"temperature": 0}
            )
            os.kill(other.processes[0].pid, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="no decode node"):
            list(response)
        with pytest.raises(anthropic.APIStatusError, match="no decode node") as failure:
            list(message)
        assert failure.value.body["error"]["type"] == "overloaded_error"
