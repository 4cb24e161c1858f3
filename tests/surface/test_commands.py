"""Commands, flags, variables and the keys of the TOML file."""

import enum
import os
import re
import tomllib
import typing
from types import NoneType

import pytest
import typer

from surface.record import FOLDER, assert_kept, fact, new_surface, read
from triptych.cli import app

COMMAND = typer.main.get_command(app)
SETTINGS = {key.replace("_", "-"): value for key, value in tomllib.loads((FOLDER / "config.toml").read_text()).items()}
each_server = pytest.mark.parametrize("command", ["up", "router", "encode", "prefill", "decode"])


@pytest.fixture(autouse=True)
def without_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TRIPTYCH_")]:
        monkeypatch.delenv(name)


def add_command(surface, name, command):
    surface[name] |= {"passes-on-unknown-flags"} if command.context_settings.get("ignore_unknown_options") else set()
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        for spelling in [f"argument{arguments.index(each)}"] if each in arguments else each.opts + each.secondary_opts:
            surface[f"{name}.{spelling}"] = set(facts_of(each, typing.get_type_hints(command.callback)[each.name]))
    for child, each in getattr(command, "commands", {}).items():
        add_command(surface, f"{name} {child}", each)


def kind_facts(kind):
    """From the annotation, since typer's own types differ between its releases."""
    if typing.get_origin(kind) is typing.Literal:
        return {"choice", *(fact("is", value) for value in typing.get_args(kind))}
    if members := typing.get_args(kind):
        return {each for member in members if member not in (NoneType, ...) for each in kind_facts(member)}
    if issubclass(kind, enum.Enum):
        return {"choice", *(fact("is", member.value) for member in kind)}
    return {kind.__name__.lower()}


def facts_of(parameter, kind):
    yield from ["size"] if parameter.metavar == "SIZE" else kind_facts(kind)
    bounded = getattr(parameter, "type", parameter)
    yield from (fact(end, getattr(bounded, end)) for end in ("min", "max") if getattr(bounded, end, None) is not None)
    yield from (word for word in ("required", "multiple", "is_flag") if getattr(parameter, word, False))
    variables = [parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar or []
    yield from (fact(f"variable{rank}", variable) for rank, variable in enumerate(variables, 1))
    shown = getattr(parameter, "show_default", None)
    size = re.search(r"Default: (\d+[KMG]iB)", getattr(parameter, "help", None) or "")
    default = shown if isinstance(shown, str) else size[1] if size else parameter.default
    yield fact("default", None if default is None or default is False else str(default))


def test_commands_and_flags():
    add_command(surface := new_surface(), "triptych", COMMAND)
    assert_kept("commands.txt", surface)


def settings_of(command):
    prefix = f"triptych {command}.--"
    return {name.removeprefix(prefix) for name in read("commands.txt") if name.startswith(prefix)} - {"config"}


def refused(capsys, command, *flags):
    """The settings that the command finds fault with. Each caller gives it a bad port, so that nothing starts."""
    with pytest.raises(SystemExit) as ended:
        COMMAND.main([command, *map(str, flags)])
    error = capsys.readouterr().err
    named = set(re.findall(r"--([a-z-]+):", error))
    assert ended.value.code != 0 and named, error
    return named


@each_server
def test_the_released_file_has_every_setting_and_none_is_refused(command, capsys):
    assert settings_of(command) <= SETTINGS.keys()
    assert refused(capsys, command, "--config", FOLDER / "config.toml", "--port", 65_536) == {"port"}


@each_server
@pytest.mark.parametrize("separator", "-_")
def test_each_setting_is_a_key_and_a_variable_that_beats_it(command, separator, tmp_path, monkeypatch, capsys):
    """Every key gets a value that no setting takes. It is read if it is refused, and beaten if it no longer is."""
    names, config = settings_of(command), tmp_path / "bad.toml"
    config.write_text("".join(f"{name.replace('-', separator)} = {{ bad = 1 }}\n" for name in names))
    monkeypatch.setenv("TRIPTYCH_CONFIG", str(config))
    for port in ("port", "metrics-port"):
        assert refused(capsys, command, f"--{port}", 65_536) == names
    for name in names:
        value = SETTINGS[name]
        text = ",".join(value) if isinstance(value, list) else str(value)
        monkeypatch.setenv(f"TRIPTYCH_{name.upper().replace('-', '_')}", text)
    for port in ("port", "metrics-port"):
        assert refused(capsys, command, f"--{port}", 65_536) == {port}
