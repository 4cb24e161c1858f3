from types import SimpleNamespace

from router.api.chat import _ChatWriter
from router.generation.choices import Step


def test_choices_are_opened_in_order_whichever_has_a_token_first():
    body = SimpleNamespace(model="m", return_token_ids=False)
    writer = _ChatWriter(body, SimpleNamespace(tools=(), logprobs=None, must_call=False), None)
    chunks = [chunk for index in (0, 2, 1) for chunk in writer.chunks(Step(index, 7, "a", None, None, False))]
    seen = [(choice["index"], "role" in choice["delta"]) for chunk in chunks for choice in chunk["choices"]]
    assert seen == [(0, True), (0, False), (1, True), (2, True), (2, False), (1, False)]
