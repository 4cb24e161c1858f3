"""Fields that mean the same on every API."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, model_validator

MaxTokens = Annotated[int, Field(ge=1)]
Temperature = Annotated[float, Field(ge=0, le=100)]
TopP = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
U64 = Annotated[int, Field(ge=0, lt=2**64)]
Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=64)]
Seconds = Annotated[float, Field(ge=0)]


class Strict(BaseModel):
    """An unknown field is refused: ignoring one that would change the result gives a wrong answer."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: object) -> object:
        """Some clients send every field that they know, as null."""
        return {name: field for name, field in value.items() if field is not None} if isinstance(value, dict) else value


class Usage(BaseModel):
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
