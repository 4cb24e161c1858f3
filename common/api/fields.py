"""Fields that mean the same on every API."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, WrapValidator, model_validator

_MAX_FIELDS = 1000
MAX_MESSAGES = 32_768
MAX_PARTS = 16_384
"""Of one message."""

MaxTokens = Annotated[int, Field(ge=1)]
Temperature = Annotated[float, Field(ge=0, le=100)]
TopP = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
U64 = Annotated[int, Field(ge=0, lt=2**64)]
Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=64)]
Seconds = Annotated[float, Field(ge=0)]


@dataclass(frozen=True)
class SplitText:
    """A string in parts, because it may be too long to make or copy in one go."""

    parts: list[str]

    @classmethod
    def of(cls, text: "str | SplitText") -> "SplitText":
        return cls([text]) if isinstance(text, str) else text


MediaData = Annotated[
    str | SplitText,
    GetPydanticSchema(lambda _, handler: handler(str)),
    WrapValidator(lambda value, handler: value if isinstance(value, SplitText) else handler(value)),
]
"""A string that holds or names a file. The router's parser splits a long one."""
CacheSalt = Annotated[str, Field(min_length=1, max_length=1024)]


class Strict(BaseModel):
    """An unknown field is refused: ignoring one that would change the result gives a wrong answer."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)
    ignored: ClassVar[frozenset[str]] = frozenset()
    """Fields that cannot change the answer."""
    neutral: ClassVar[dict[str, object]] = {}
    """Fields that are not supported, each with the value at which it asks for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, value: object) -> object:
        """Some clients send every field that they know, as null."""
        if not isinstance(value, dict):
            return value
        if len(value) > _MAX_FIELDS:  # or pydantic would make an error for each
            raise ValueError(f"it has more than {_MAX_FIELDS} fields")
        known = ((name, field) for name, field in value.items() if name not in cls.ignored)
        return {name: field for name, field in known if field is not None and field != cls.neutral.get(name)}


class Usage(BaseModel):
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
