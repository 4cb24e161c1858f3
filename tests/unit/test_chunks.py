from types import SimpleNamespace

from common.rpc.protocol import ModelId
from router.api.chat import _ChatWriter
from router.api.schema import ChatCompletionBody
from router.generation.output import Reading, Step


def test_choices_are_opened_in_order_whichever_has_a_token_first():
    body = ChatCompletionBody.model_validate({"messages": [{"role": "user", "content": "Hi"}]})
    choice = SimpleNamespace(output=SimpleNamespace(reading=Reading(None, frozenset())))
    choices = SimpleNamespace(model=SimpleNamespace(id=ModelId("m", "1")), each=[choice])
    writer = _ChatWriter(body, SimpleNamespace(logprobs=None), choices)
    steps = [Step(index, 7, "a", None, None, None, None, False) for index in (0, 2, 1)]
    chunks = [chunk for step in steps for chunk in writer.chunks(step)]
    seen = [(choice["index"], "role" in choice["delta"]) for chunk in chunks for choice in chunk["choices"]]
    assert seen == [(0, True), (0, False), (1, True), (2, True), (2, False), (1, False)]
