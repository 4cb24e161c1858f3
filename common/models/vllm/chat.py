"""The chat template that vLLM uses for a model, and what it writes for an item."""

from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from vllm.renderers.hf import resolve_chat_template, resolve_chat_template_content_format

from common.errors import UnsupportedModelError
from common.models.markers import sample_chat
from common.wire import Modality

# Goes before a template that takes only strings. As on vLLM, a message's media come first, and each part has a line.
_JOIN_PARTS = """
{%- set joined = namespace(messages=[], media=[], texts=[]) %}
{%- for message in messages %}
  {%- if message.content is string %}
    {%- set joined.messages = joined.messages + [message] %}
  {%- else %}
    {%- set joined.media = [] %}
    {%- set joined.texts = [] %}
    {%- for part in message.content %}
      {%- if part.type == "text" %}
        {%- set joined.texts = joined.texts + [part.text] %}
      {%- else %}
        {%- set joined.media = joined.media + [MARKERS[part.type]] %}
      {%- endif %}
    {%- endfor %}
    {%- set joined.messages = joined.messages + [dict(message, content=(joined.media + joined.texts) | join("\\n"))] %}
  {%- endif %}
{%- endfor %}
{%- set messages = joined.messages -%}
"""


@dataclass(frozen=True)
class Chat:
    """What the router reads of a `transformers` processor."""

    tokenizer: Any
    chat_template: str


def find_chat(model_config: Any, tokenizer: Any, candidates: dict[Modality, list[str]]) -> Chat:
    template = resolve_chat_template(tokenizer, None, None, model_config=model_config)
    if not template:
        raise UnsupportedModelError("it has no chat template")
    if resolve_chat_template_content_format(template, None, "auto", tokenizer, model_config=model_config) == "string":
        markers = {modality.name.lower(): texts[0] for modality, texts in candidates.items() if texts}
        template = _JOIN_PARTS.replace("MARKERS", repr(markers)) + template
    return Chat(tokenizer, template)


def find_marker(chat: Chat, modality: Modality, candidates: list[str]) -> str | None:
    try:
        text = sample_chat(chat, modality, items=2)
    except (TemplateError, TypeError, ValueError):
        return None
    return next((marker for marker in candidates if text.count(marker) == 2), None)
