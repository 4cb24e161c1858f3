"""Compares a surface, which maps names to sets of facts, with its record."""

import json
from collections import defaultdict
from pathlib import Path

FOLDER = Path(__file__).parent
_BOUNDS = {"minimum": "min", "exclusiveMinimum": "min-open", "minLength": "min-length", "minItems": "min-items"}
_BOUNDS |= {"maximum": "max", "exclusiveMaximum": "max-open", "maxLength": "max-length", "maxItems": "max-items"}


def new_surface():
    return defaultdict(set)


def fact(name, value):
    return f"{name}={value if isinstance(value, str) and value else json.dumps(value)}".replace(" ", "_")


def read(file):
    lines = (line.partition(":") for line in (FOLDER / file).read_text().splitlines())
    return {name: set(facts.split()) for name, _, facts in lines}


def assert_kept(file, surface):
    if not (FOLDER / file).exists():
        lines = [" ".join([f"{name}:", *sorted(facts)]) for name, facts in sorted(surface.items())]
        (FOLDER / file).write_text("\n".join(lines) + "\n")
        raise AssertionError(f"{file} was missing, and has been recorded")
    released = read(file)
    problems = [f"{name} is gone" for name in released if name not in surface]
    for name, facts in surface.items():
        if lost := [each for each in released.get(name, ()) if not _holds(each, facts)]:
            problems.append(f"{name} had {' '.join(sorted(lost))}, and has {' '.join(sorted(facts))}")
        if "required" in facts and "required" not in released.get(name, ()) and name.rpartition(".")[0] in released:
            problems.append(f"{name} has become required")
    assert not problems, "\n".join([f"{file} no longer holds:", *problems])


def _holds(released, facts):
    """A demand on the caller may be dropped, and a bound widened."""
    name, _, value = released.partition("=")
    if name in _BOUNDS.values():
        sign = 1 if name.startswith("max") else -1
        bounds = [float(each.partition("=")[2]) for each in facts if each.startswith(f"{name}=")]
        return not bounds or any(sign * bound >= sign * float(value) for bound in bounds)
    return released in facts or released == "required"


def add_schema(surface, name, schema, document, demand):
    """Follows references, so that schemas may be renamed. An object is named after its `type`, if that is fixed.

    `demand` is the fact for a field that must be there: `required` of a caller, or `always` in a reply.
    """
    if "$ref" in schema:
        target = document
        for step in schema["$ref"].split("/")[1:]:
            target = target[step]
        schema = target | {key: value for key, value in schema.items() if key != "$ref"}
    facts, fields = surface[name], schema.get("properties", {})
    facts |= {fact("is", value) for value in _values(schema)}
    facts |= {fact(short, schema[key]) for key, short in _BOUNDS.items() if key in schema}
    facts |= {schema["type"]} if "type" in schema else set()
    facts |= {fact("default", schema["default"])} if _is_plain(schema.get("default")) else set()
    parts = [(name, member) for member in (*schema.get("anyOf", ()), *schema.get("oneOf", ()))]
    parts += [(name + end, schema.get(key)) for key, end in (("items", "[]"), ("additionalProperties", ".*"))]
    parts.append((name, schema.get("contentSchema")))
    for owner in [f"{name}({kind})" for kind in _values(fields.get("type", {}))] or [name]:
        surface[owner] |= set()
        parts += [(f"{owner}.{field}", each) for field, each in fields.items()]
        for field in schema.get("required", ()):
            surface[f"{owner}.{field}"].add(demand)
    for part, each in parts:
        if isinstance(each, dict):
            add_schema(surface, part, each, document, demand)


def _values(schema):
    return [schema["const"]] if "const" in schema else schema.get("enum", [])


def _is_plain(default):
    """An object's default would grow with its fields, which have their own lines."""
    return default is not None and not isinstance(default, dict)


def add_fields(surface, name, value):
    """The names in a JSON value."""
    surface[name] |= set()
    if isinstance(value, dict):
        for field, each in value.items():
            add_fields(surface, f"{name}.{field}", each)
    elif isinstance(value, list):
        for each in value:
            add_fields(surface, f"{name}[]", each)


def add_response(surface, name, response):
    surface[name] |= {str(response.status_code), response.headers["content-type"].partition(";")[0]}
    surface[name] |= {"x-request-id", "www-authenticate"} & set(response.headers)
