"""A tag in a stream of text may come in parts."""


def before_tag(text: str, tag: str) -> str:
    """The text without an ending that may be the tag's beginning."""
    begun = next(length for length in reversed(range(len(tag))) if text.endswith(tag[:length]))
    return text[: len(text) - begun]
