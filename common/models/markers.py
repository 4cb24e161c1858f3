"""Finds the text that a model's chat template writes for an item of each modality."""

from typing import Any

from jinja2 import TemplateError

from common.wire import Modality

_PARTS = {
    Modality.IMAGE: ("image_processor",),
    Modality.VIDEO: ("video_processor",),
    Modality.AUDIO: ("audio_processor", "feature_extractor"),
}
_TOKEN_NAMES = "fake_{}_token", "{}_token", "{}_placeholder_token"


def sample_chat(processor: Any, modality: Modality, items: int, text: str = "What is this?") -> str:
    kind = modality.name.lower()
    content = [*[{"type": kind, kind: ""}] * items, {"type": "text", "text": text}]
    return str(
        processor.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}],
            chat_template=processor.chat_template,
            add_generation_prompt=True,
            tokenize=False,
        )
    )


def audio_processor_of(processor: Any) -> Any:
    return next(filter(None, (getattr(processor, part, None) for part in _PARTS[Modality.AUDIO])), None)


def find_markers(processor: Any, config: Any) -> dict[Modality, str]:
    """For the modalities that the processor and the template know. Not every size of a model has every tower."""
    towers = {each: "audio_config" if each is Modality.AUDIO else "vision_config" for each in Modality}
    markers = {each: _marker(processor, each) for each in Modality if getattr(config, towers[each], True) is not None}
    return {modality: marker for modality, marker in markers.items() if marker}


def _marker(processor: Any, modality: Modality) -> str | None:
    """The processor's token, with the control tokens that wrap it. Some processors replace those too."""
    if not any(getattr(processor, part, None) for part in _PARTS[modality]):
        return None
    try:
        text = sample_chat(processor, modality, items=2)
    except (TemplateError, TypeError, ValueError):
        return None
    tokens = (str(getattr(processor, name.format(modality.name.lower()), None) or "") for name in _TOKEN_NAMES)
    token = next((token for token in tokens if token and text.count(token) == 2), None)
    if token is None:
        return None
    before, between, after = text.split(token)
    controls = sorted(map(str, processor.tokenizer.added_tokens_decoder.values()), key=len, reverse=True)
    opening = next((each for each in controls if before.endswith(each) and between.endswith(each)), "")
    closing = next((each for each in controls if after.startswith(each) and between.startswith(each)), "")
    return opening + token + closing if opening.strip() and closing.strip() and opening != closing else token


def begins_with_bos(tokenizer: Any, chat: str) -> bool:
    """A processor lets the tokenizer add its BOS token, unless the template has written one."""
    return bool(tokenizer.bos_token and chat.startswith(tokenizer.bos_token))
