"""`triptych.client` and `common.wire`. The wire's bytes are pinned by `unit/test_wire.py`."""

import enum
import inspect
import re
import types
import typing

import msgspec
import pydantic

import common.wire
import triptych.client
from surface.record import add_schema, assert_kept, fact, new_surface

_PROTOCOLS = ("__init__", "__aenter__", "__aexit__", "__eq__")


def type_facts(kind, word="type"):
    """One for each member of a union, without the modules that the types come from."""
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return {each for member in members for each in type_facts(member, word)}
    if origin is typing.Literal:
        return {fact("is", member) for member in members}
    if origin is typing.Annotated:
        return type_facts(members[0], word)
    return {fact(word, re.sub(r"\w+\.| ", "", inspect.formatannotation(kind)))}


def add_parameters(surface, name, function):
    signature = inspect.signature(function, eval_str=True)
    for position, each in enumerate(signature.parameters.values()):
        if typing.get_origin(each.annotation) is typing.Unpack:
            options = typing.get_args(each.annotation)[0]
            for option, kind in typing.get_type_hints(options).items():
                surface[f"{name}.{option}"] |= type_facts(kind) | {"keyword"}
                surface[f"{name}.{option}"] |= {"required"} if option in options.__required_keys__ else set()
        elif each.name != "self" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            facts = surface[f"{name}.{each.name}"]
            facts |= type_facts(each.annotation) | ({"keyword"} if each.kind != each.POSITIONAL_ONLY else set())
            facts |= {fact("position", position)} if each.kind != each.KEYWORD_ONLY else set()
            facts.add("required" if each.default is each.empty else fact("default", repr(each.default)))
    return signature


def add_function(surface, name, function):
    surface[name] |= type_facts(add_parameters(surface, name, function).return_annotation, "returns")
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    surface[name].add("async" if is_async else "sync")


def add_class(surface, name, kind, exported):
    bases = [base for base in kind.__mro__[1:-1] if base in exported or base.__module__ == "builtins"]
    surface[name] |= {fact("base", base.__name__) for base in bases}
    if issubclass(kind, pydantic.BaseModel):
        schema = kind.model_json_schema()
        return add_schema(surface, name, schema, schema, "required")
    if issubclass(kind, msgspec.Struct):
        surface[name] |= {fact(key, getattr(kind.__struct_config__, key)) for key in ("array_like", "tag")}
        for index, field in enumerate(kind.__struct_fields__):
            surface[f"{name}.{field}"].add(fact("index", index))
        return add_parameters(surface, name, kind)
    if issubclass(kind, enum.Enum):
        surface[name] |= {fact(member.name, member.value) for member in kind}
    for owner in (base for base in reversed(kind.__mro__) if base.__module__ not in ("builtins", "enum", "typing")):
        for member in vars(owner):
            if (member in _PROTOCOLS or member[0] != "_") and inspect.isroutine(found := getattr(kind, member)):
                add_function(surface, f"{name}.{member}", found)


def surface_of(module, *instances):
    surface, exported = new_surface(), [getattr(module, name) for name in module.__all__]
    for name, value in zip(module.__all__, exported, strict=True):
        if inspect.isclass(value):
            add_class(surface, name, value, exported)
        elif inspect.isfunction(value):
            add_function(surface, name, value)
        else:
            surface[name] |= type_facts(value)
    for instance in instances:
        surface[type(instance).__name__] |= {fact("has", name) for name in dir(instance) if is_data(instance, name)}
    return surface


def is_data(instance, name):
    return name[0] != "_" and not callable(getattr(instance, name))


def test_the_client():
    assert_kept("client.txt", surface_of(triptych.client, triptych.client.ConnectionLostError("lost")))


def test_the_wire():
    assert_kept("wire.txt", surface_of(common.wire, common.wire.Tensor("uint8", [1], b"x")))
