"""The fields that hold an answer to a format: OpenAI's `response_format`, and vLLM's `structured_outputs`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, Json

from common.api.fields import Strict
from router.errors import refusal
from router.request import AnswerFormat

_MAX_CHOICES = 10_000
_ANY_OBJECT = {"type": "object"}

Schema = dict[str, Any]
_Choices = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1, max_length=_MAX_CHOICES)]


class TextFormat(Strict):
    type: Literal["text"]

    def internal(self, param: str) -> None:
        return None


class JsonObjectFormat(Strict):
    type: Literal["json_object"]

    def internal(self, param: str) -> AnswerFormat:
        return AnswerFormat("json", _ANY_OBJECT, param)


class NamedSchema(Strict):
    name: str | None = None
    description: str | None = None
    schema_: Schema = Field(default_factory=dict, alias="schema")
    strict: bool | None = None
    """A schema is enforced either way."""

    def internal(self, param: str) -> AnswerFormat:
        return AnswerFormat("json", self.schema_, param)


class JsonSchemaFormat(Strict):
    type: Literal["json_schema"]
    json_schema: NamedSchema

    def internal(self, param: str) -> AnswerFormat:
        return self.json_schema.internal(param)


class FlatSchemaFormat(NamedSchema):
    """As the Responses and Messages APIs write it."""

    type: Literal["json_schema"]


class StructuredOutputs(Strict):
    ignored: ClassVar = frozenset({"disable_any_whitespace"})  # JSON never has free whitespace
    neutral: ClassVar = {"disable_additional_properties": False}

    json_: Schema | Json[Schema] | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: _Choices | None = None
    grammar: Annotated[str, Field(min_length=1)] | None = None
    """In GBNF or Lark."""

    def internal(self, param: str) -> AnswerFormat | None:
        each = [
            AnswerFormat("json", self.json_, f"{param}.json"),
            AnswerFormat("json", _ANY_OBJECT if self.json_object else None, f"{param}.json_object"),
            AnswerFormat("regex", self.regex, f"{param}.regex"),
            AnswerFormat("choice", self.choice, f"{param}.choice"),
            AnswerFormat("grammar", self.grammar, f"{param}.grammar"),
        ]
        return only_format(*(given for given in each if given.value is not None))


def only_format(*formats: AnswerFormat | None) -> AnswerFormat | None:
    given = [each for each in formats if each]
    if len(given) > 1:
        raise refusal(given[1].param, f"it cannot be combined with {given[0].param}")
    return given[0] if given else None
