"""What the frameworks' users write. `test_frameworks.py` runs one function of this file, and reads what it prints."""

import asyncio
import base64
import inspect
import json
import sys
from pathlib import Path

from pydantic import BaseModel

QUESTION = "Will it rain?"
MESSAGES = [{"role": "user", "content": QUESTION}]


class Verdict(BaseModel):
    is_colourful: bool


def weather(city: str, days: int) -> str:
    """Get the forecast for a city."""
    print("weather", city, days)
    return "rain"


def encoded(path):
    return base64.b64encode(Path(path).read_bytes()).decode()


def langchain(model):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    for chosen in (f"openai:{model}", init_chat_model(f"openai:{model}", use_responses_api=True), f"anthropic:{model}"):
        agent = create_agent(model=chosen, tools=[weather], system_prompt="Be brief.")
        print(agent.invoke({"messages": MESSAGES})["messages"][-1].text)
        *_, (_, state) = agent.stream({"messages": MESSAGES}, stream_mode=["messages", "values"])
        print(state["messages"][-1].text)


def langchain_schema(model, path):
    from langchain.chat_models import init_chat_model

    content = [{"type": "image", "base64": encoded(path), "mime_type": "image/png"}, {"type": "text", "text": "Judge."}]
    judge = init_chat_model(f"openai:{model}").with_structured_output(Verdict)
    print(judge.invoke([{"role": "user", "content": content}]).is_colourful)


async def pydantic_ai(model):
    from pydantic_ai import Agent

    for provider in ("openai", "openai-chat", "anthropic"):
        agent = Agent(f"{provider}:{model}", tools=[weather], instructions="Be brief.")
        print((await agent.run(QUESTION)).output)
        async with agent.run_stream_events(QUESTION) as events:
            print([event async for event in events][-1].result.output)


def pydantic_ai_schema(model, path):
    from pydantic_ai import Agent, BinaryContent

    image = BinaryContent(Path(path).read_bytes(), media_type="image/png")
    agent = Agent(f"openai:{model}", output_type=Verdict, model_settings={"temperature": 0})
    print(agent.run_sync([image, "Judge."]).output.is_colourful)


async def agents_sdk(model):
    from agents import Agent, Runner, function_tool, set_default_openai_api

    for api in ("responses", "chat_completions"):
        set_default_openai_api(api)
        agent = Agent(name="Forecaster", instructions="Be brief.", model=model, tools=[function_tool(weather)])
        config = _any_model_name()
        print((await Runner.run(agent, QUESTION, run_config=config)).final_output)
        result = Runner.run_streamed(agent, QUESTION, run_config=config)
        async for _ in result.stream_events():
            pass
        print(result.final_output)


def agents_sdk_schema(model, path):
    from agents import Agent, Runner

    image = {"type": "input_image", "detail": "auto", "image_url": f"data:image/png;base64,{encoded(path)}"}
    items = [{"role": "user", "content": [image]}, {"role": "user", "content": "Judge."}]
    agent = Agent(name="Judge", model=model, output_type=Verdict)
    print(Runner.run_sync(agent, items, run_config=_any_model_name()).final_output.is_colourful)


def _any_model_name():
    """By default, this SDK takes what stands before a slash for the name of a provider."""
    from agents import OpenAIProvider, RunConfig

    return RunConfig(model_provider=OpenAIProvider())


def litellm(model):
    import litellm
    from litellm import completion, stream_chunk_builder

    litellm.suppress_debug_info = True
    schema = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    for provider in ("openai", "anthropic"):
        for stream in (False, True):
            reply = completion(f"{provider}/{model}", MESSAGES, tools=tools, stream=stream)
            message = (stream_chunk_builder(list(reply)) if stream else reply).choices[0].message
            assert message.reasoning_content
            (call,) = message.tool_calls
            result = {
                "role": "tool",
                "tool_call_id": call.id,
                "content": weather(**json.loads(call.function.arguments)),
            }
            print(
                completion(f"{provider}/{model}", [*MESSAGES, message, result], tools=tools).choices[0].message.content
            )


def litellm_overflow(model):
    import litellm

    litellm.suppress_debug_info = True
    for provider in ("openai", "anthropic"):
        try:
            litellm.completion(f"{provider}/{model}", [{"role": "user", "content": "a " * 3000}])
        except litellm.BadRequestError as error:
            print(type(error).__name__)


def litellm_transcription(model, path):
    from litellm import transcription

    with Path(path).open("rb") as file:
        print(transcription(f"openai/{model}", file).text)


def strands(model):
    from strands import Agent, tool
    from strands.models.openai import OpenAIModel

    agent = Agent(OpenAIModel(model_id=model), tools=[tool(weather)], system_prompt="Be brief.", callback_handler=None)
    print(str(agent(QUESTION)).strip())


if __name__ == "__main__":
    result = globals()[sys.argv[1]](*sys.argv[2:])
    if inspect.iscoroutine(result):
        asyncio.run(result)
