"""The grammar, in llguidance's Lark notation, that a request's answer format, tools and reasoning budget demand."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from common.engine.grammar import MAX_PROPERTIES
from router.errors import refusal
from router.prompt.reasoning import Reasoning
from router.prompt.safe_tokenizer import any_of
from router.prompt.tools.formats import ToolFormat
from router.request import AnswerFormat, ChatRequest, Tool

# With free whitespace, a model that is kept from what it wants to say writes spaces until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_CHARACTERS = 256_000
_MAX_PROPERTIES_IN_ALL = 32_000  # over a request's choices. Each of them costs time in every step.
_TEXT = r"TEXT: /(.|\n)*/"


class OutputGrammar:
    """Of one model. Raises ValueError for a format that is wrong, or past a limit."""

    def __init__(self, tool_format: ToolFormat, tag_tokens: Mapping[str, int]) -> None:
        """`tag_tokens` has those tags that the model writes as one token."""
        self._form, self._tag_tokens = tool_format, tag_tokens
        self._tag = any_of(tag_tokens)

    def of(self, request: ChatRequest, reasoning: Reasoning | None) -> str | None:
        budget = request.reasoning_budget if reasoning else None
        rules = self._answer(request)
        if rules is None and budget is None:
            return None
        rules = rules or [self._any_answer(request)]
        if reasoning is None:
            return "\n".join(["start: answer", *rules, _TEXT])
        return "\n".join([*self._reasoning(reasoning, budget), *rules, _TEXT])

    def _reasoning(self, reasoning: Reasoning, budget: int | None) -> list[str]:
        opening, closing = self._literal(reasoning.form.opening), self._literal(reasoning.form.close)
        if reasoning.form.close not in self._tag_tokens:
            if budget is not None:
                raise refusal("thinking_token_budget", "the model has no token that ends its reasoning")
            thought = [f"thought[lazy]: TEXT {closing}"]
        elif budget is None:
            thought = [f"thought: TEXT {closing}"]
        else:
            thought = [f"thought: bounded {closing}", f"bounded[max_tokens={budget}]: TEXT"] if budget else []
            thought = thought or [f"thought: {closing}"]
        closed = r'thought ("\n\n" | "\n")?'
        return [f"start: {closed} answer" if reasoning.has_begun else f"start: ({opening} {closed})? answer", *thought]

    def _answer(self, request: ChatRequest) -> list[str] | None:
        """None if any will do."""
        tools, answer_format = request.callable_tools, request.answer_format
        has_rules = request.must_call or not request.parallel_calls or len(tools) < len(request.tools)
        if answer_format is None and not (tools and (has_rules or any(tool.strict for tool in tools))):
            return None
        _check_size([answer_format and answer_format.value, *(tool.parameters for tool in tools)], request.choices)
        formatted = answer_format and _formatted(answer_format)
        if not tools:
            return [f"answer: {formatted}"]
        form, opening = self._form, self._literal(self._form.open)
        if request.must_call:
            answer = f"{opening} calls"
        elif formatted:
            answer = f"{opening} calls | {formatted}"
        elif not form.is_tagged:
            answer = f"{opening} calls | PROSE\nPROSE: /[^{{\\s]/ TEXT"
        elif form.open in self._tag_tokens:
            answer = f"TEXT ({opening} calls)?"
        else:
            answer = f"TEXT | lead calls\nlead[lazy]: TEXT {opening}"
        has_more = request.parallel_calls and form.separator is not None
        more = f"({self._literal(form.separator or '')} {opening} call)*" if has_more else ""
        return [f"answer: {answer}", f"calls: call {more}", f"call: {' | '.join(map(self._call, tools))}"]

    def _any_answer(self, request: ChatRequest) -> str:
        """Text matches no control token, so those of calls are named."""
        tags = [self._literal(tag) for tag in self._form.tags if request.tools and tag in self._tag_tokens]
        return f"answer: TEXT (({' | '.join(tags)}) TEXT)*" if tags else "answer: TEXT"

    def _call(self, tool: Tool) -> str:
        before, after = map(self._literal, self._form.frame(tool.name))
        schema = tool.parameters or {"additionalProperties": False}
        return f"{before} {_json({**schema, 'type': 'object'}, is_lenient=not tool.strict)} {after}"

    def _literal(self, text: str) -> str:
        terms = []
        for plain, tag in zip(self._tag.split(text), [*self._tag.findall(text), ""], strict=True):
            terms += [_quoted(plain)] if plain else []
            terms += [f"<[{self._tag_tokens[tag]}]>"] if tag else []
        return " ".join(terms)


def _formatted(answer_format: AnswerFormat) -> str:
    value = answer_format.value
    match answer_format.kind:
        case "json":
            return _json(value)
        case "regex":
            return f"/{regex_to_lark(value, 'dw')}/"
        case "choice":
            return f"({' | '.join(map(_quoted, value))})"
        case "grammar":
            try:
                return f"%lark {{\n{any_to_lark(value)}\n}}"
            except Exception as error:  # the converter has no class of its own for all that it raises
                raise ValueError(f"it is neither GBNF nor Lark: {str(error)[:200]}") from error


def _check_size(schemas: list[Any], choices: int) -> None:
    if len(msgspec.json.encode(schemas)) > _MAX_CHARACTERS:
        raise ValueError(f"the schemas exceed {_MAX_CHARACTERS} characters")
    widest, most = _most_properties(schemas), min(MAX_PROPERTIES, _MAX_PROPERTIES_IN_ALL // choices)
    if widest > most:
        raise ValueError(
            f"an object has {widest} optional properties, and with {choices} choice(s) the limit is {most}"
        )


def _most_properties(schema: Any) -> int:
    """Of any value in the schema."""
    if isinstance(schema, list):
        return max(map(_most_properties, schema), default=0)
    if not isinstance(schema, dict):
        return 0
    return max(_optional_properties(schema), _most_properties(list(schema.values())))


def _optional_properties(schema: Any) -> int:
    """Of one value. The parser follows all its alternatives at once, so they add up."""
    if not isinstance(schema, dict):
        return 0
    properties, required = schema.get("properties"), schema.get("required")
    required = {name for name in required if isinstance(name, str)} if isinstance(required, list) else set()
    lists = (schema.get(keyword) for keyword in ("anyOf", "oneOf", "allOf"))
    alternatives = [each for listed in lists if isinstance(listed, list) for each in listed]
    own = len(properties.keys() - required) if isinstance(properties, dict) else 0
    return own + sum(map(_optional_properties, alternatives))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json(schema: dict[str, Any], is_lenient: bool = False) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT | {'lenient': is_lenient}})}"
