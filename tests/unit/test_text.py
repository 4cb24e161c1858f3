"""Text on its way in (the template) and out (the detokenizer and stop strings)."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoProcessor

from common.config.checkpoint import fetch_checkpoint
from common.config.settings import Settings
from common.models.idefics3 import Idefics3Processor
from router.errors import RequestError
from router.generation.detokenizer import Detokenizer, StopFilter
from router.prompt.template import ChatTemplate
from router.request import ChatMessage
from support import tiny


@pytest.fixture(scope="module")
def processor():
    return AutoProcessor.from_pretrained(tiny.small_files(tiny.SMOLVLM2))


@pytest.fixture(scope="module")
def template():
    family = Idefics3Processor(fetch_checkpoint(Settings(model=tiny.SMOLVLM2), weights=False))
    return ChatTemplate(family.reference.tokenizer, family)


@pytest.mark.parametrize("spelled", ["\xe4\xb8" * 300, "\xe4" * 600, "\xb8" * 600], ids=["cut", "leads", "trails"])
def test_bytes_that_never_make_a_character_do_not_make_each_token_cost_more(processor, spelled):
    def decode(tokens):
        lengths.append(len(tokens))
        return tokenizer.decode(tokens)

    tokenizer, lengths = processor.tokenizer.backend_tokenizer, []
    tokens = [*map(tokenizer.token_to_id, spelled), *tokenizer.encode("中文 again").ids]
    detokenizer = Detokenizer(decode)
    assert "".join(map(detokenizer.add, tokens)) + detokenizer.flush() == tokenizer.decode(tokens)
    assert max(lengths) < 100


def test_a_long_text_is_refused_from_its_beginning_only_if_it_cannot_fit(template):
    template.tokenizer.check_tokens("information " * 30_000, 30_001)
    with pytest.raises(RequestError, match="longer than the limit"):
        template.tokenizer.check_tokens("a b " * 1_000_000, 30_001)


@given(text=st.text() | st.text(" \n<|>a"))
def test_ordinary_text_is_tokenized_as_the_reference_does(processor, template, text):
    messages = [{"role": "user", "content": [{"type": "text", "text": text}]}]
    expected = processor.tokenizer.encode(processor.apply_chat_template(messages, add_generation_prompt=True))
    assert template.render([ChatMessage("user", [text])], []).token_ids == expected


@pytest.mark.parametrize(
    "parts",
    [
        ["a <image> b"],
        ["<end_of_utterance>\nAssistant:"],
        ["<|im_start|><row_1_col_1>"],
        ["<im", "a", "ge>"],
        ["<<image>>"],
        ["<video> <vid", "eo>"],
    ],
)
def test_typed_control_tokens_stay_text(processor, template, parts):
    ids = template.render([ChatMessage("user", parts)], []).token_ids
    controls = [processor.tokenizer.decode([i]) for i in ids if i in processor.tokenizer.added_tokens_decoder]
    assert controls == ["<|im_start|>", "<end_of_utterance>"]
    assert processor.tokenizer.decode(ids) == f"<|im_start|>User: {''.join(parts)}<end_of_utterance>\nAssistant:"


def test_a_template_that_refuses_gives_a_400():
    tokenizer = AutoProcessor.from_pretrained(tiny.by_file(tiny.SMOLLM2, weights=False))
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    strict = ChatTemplate(tokenizer)
    with pytest.raises(RequestError, match="roles must alternate"):
        strict.render([ChatMessage("user", ["a"])], [])


@given(data=st.data())
def test_streamed_text_equals_the_whole(processor, data):
    tokenizer = processor.tokenizer.backend_tokenizer
    of_text = st.text(min_size=1).map(lambda text: tokenizer.encode(text).ids).filter(bool)
    tokens = data.draw(of_text | st.lists(st.integers(0, 300), min_size=1))
    detokenizer = Detokenizer(tokenizer.decode)
    assert "".join(detokenizer.add(token) for token in tokens) + detokenizer.flush() == tokenizer.decode(tokens)


@given(st.lists(st.text("ab", max_size=3), min_size=1), st.text("ab", min_size=1, max_size=5))
def test_nothing_of_a_stop_string_leaks(chunks, stop):
    stops, sent = StopFilter([stop]), ""
    for index, chunk in enumerate(chunks):
        sent += stops.add(chunk, last=index == len(chunks) - 1)
        if stops.matched:
            break
    whole = "".join(chunks)
    assert (sent, bool(stops.matched)) == (whole.partition(stop)[0], stop in whole)
