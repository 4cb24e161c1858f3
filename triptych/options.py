"""Makes a command from a settings class. A flag beats a TRIPTYCH_* variable, which beats the TOML file."""

import inspect
import os
import re
import shlex
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar, get_args, get_origin

import typer
from pydantic import ByteSize, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import EnvSettingsSource

from common.config.registry import read_toml
from common.config.settings import INT8, LEAST_BARE_BYTES, Dtype, EngineName, KvSettings, Settings
from common.errors import StartupError
from common.supervisor.lifecycle import LAUNCHER_VARIABLE, tell_parent
from router.settings import RouterSettings
from triptych.flag_names import (
    ALWAYS_ON,
    ENGINE_SWITCHES,
    GROUP_OF,
    VLLM_COUNTERPARTS,
    VLLM_NAMES,
    flag,
    nearest_field,
    spellings,
)
from triptych.settings import DeviceSettings, UpSettings

S = TypeVar("S", bound=Settings)

_ALL_KINDS = UpSettings, RouterSettings, DeviceSettings  # one file serves every command
_ALL_KEYS = {key for kind in _ALL_KINDS for key in kind.model_fields}
_PREFIX = "TRIPTYCH_"
_SECTIONS = {"models": "registry", "keys": "keys_file"}


def with_settings(kind: type[S], takes_model: bool = False) -> Callable[[Callable[[S], None]], Callable[..., None]]:
    def decorate(run: Callable[[S], None]) -> Callable[..., None]:
        def command(context: typer.Context, config: Path | None, source: str | None = None, **flags: Any) -> None:
            try:
                extra = context.args
                if source and source.startswith("-"):
                    extra = [source, *extra]
                elif source and flags["model"]:
                    raise StartupError("name the model once: first, or with --model")
                elif source:
                    flags["model"] = source
                run(with_engine_args(load_settings(kind, flags, config), extra))
            except StartupError as error:
                tell_parent(str(error))
                fail(error)

        by_name = {name: _parameter(name, field) for name, field in kind.model_fields.items()}
        config_option = typer.Option(
            envvar="TRIPTYCH_CONFIG",
            show_envvar=False,
            help="TOML file with any of these keys.",
            rich_help_panel=GROUP_OF["config"],
        )
        by_name["config"] = _keyword("config", Annotated[Path | None, config_option])
        parameters = [by_name[name] for name in sorted(by_name, key=list(GROUP_OF).index)]
        if takes_model:
            argument = typer.Argument(metavar="MODEL", help="Hub id or folder.", show_default=False)
            parameters.append(_keyword("source", Annotated[str | None, argument]))
        parameters.append(_keyword("context", typer.Context))
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        command.__name__, command.__doc__ = run.__name__, run.__doc__
        return command

    return decorate


def load_settings(kind: type[S], flags: dict[str, Any], config: Path | None) -> S:
    from_file = {key: value for key, value in _read_config(config).items() if key in kind.model_fields}
    given = {name: value for name, value in flags.items() if value is not None}
    values = from_file | _read_variables(kind) | given
    for name, value in values.items():
        is_size = name in kind.model_fields and _kind_of(kind.model_fields[name]) is ByteSize
        if is_size and re.fullmatch(r"\d*\.?\d+", str(value)) and 0 < float(value) < LEAST_BARE_BYTES:
            raise StartupError(
                f"{flag(name)}: {value} has no unit. Write {value}GiB or {value}MiB, or {value}B for bytes"
            )
    try:
        return kind(**values)
    except ValidationError as error:
        problems = (
            f"{flag(str(problem['loc'][0]))}: {problem['msg'].removeprefix('Value error, ')}"
            for problem in error.errors()
        )
        raise StartupError("; ".join(problems)) from error


def with_engine_args(settings: S, extra: list[str]) -> S:
    if isinstance(settings, KvSettings) and settings.quantization not in (None, INT8):
        extra = [*extra, f"--quantization={settings.quantization}"]
        settings = settings.model_copy(update={"quantization": None})
    is_vllm = isinstance(settings, KvSettings) and settings.engine is EngineName.VLLM
    extra = [each for each in extra if each not in ALWAYS_ON or (is_vllm and each in ENGINE_SWITCHES)]
    if not extra:
        return settings
    if not isinstance(settings, KvSettings) or not is_vllm:
        raise StartupError(_no_such_option(extra[0].partition("=")[0], type(settings)))
    return settings.model_copy(update={"engine_args": f"{settings.engine_args} {shlex.join(extra)}".strip()})


def _no_such_option(given: str, kind: type[Settings]) -> str:
    if not given.startswith("-"):
        return f"{given!r} follows no flag. Name a model with `triptych serve MODEL`. A flag takes one value at a time"
    if advice := VLLM_COUNTERPARTS.get(given):
        return f"no such option: {given}. {advice}"
    if nearest := nearest_field(given, kind):
        return f"no such option: {given}. Did you mean {flag(nearest)}? vLLM's other options need --engine vllm"
    return f"no such option: {given}. See --help; vLLM's options need --engine vllm"


def _read_variables(kind: type[Settings]) -> dict[str, Any]:
    """An unknown one is no error, since Kubernetes sets such variables for a Service named triptych."""
    values = {}
    for variable, value in os.environ.items():
        name = variable.removeprefix(_PREFIX).lower()
        if not variable.startswith(_PREFIX) or name in _ALL_KEYS:
            continue
        if VLLM_NAMES.get(name) in kind.model_fields:
            values[VLLM_NAMES[name]] = value
        elif LAUNCHER_VARIABLE not in os.environ and (meant := nearest_field(name, *_ALL_KINDS)) not in (None, name):
            typer.echo(f"warning: {variable} has no effect. Did you mean {_PREFIX}{str(meant).upper()}?", err=True)
    return values | EnvSettingsSource(kind)()


def _read_config(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    values = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
    values = {VLLM_NAMES.get(key, key): value for key, value in values.items()}
    for section, setting in _SECTIONS.items():
        if values.pop(section, None) is not None:
            values.setdefault(setting, path)
    if unknown := values.keys() - _ALL_KEYS:
        nearest = {key: nearest_field(key, *_ALL_KINDS) for key in sorted(unknown)}
        named = (f"{key} (did you mean {meant}?)" if meant else key for key, meant in nearest.items())
        raise StartupError(f"{path} has unknown keys: {', '.join(named)}")
    return values


def _kind_of(field: FieldInfo) -> Any:
    kind: Any = field.annotation
    if get_origin(kind) is not list:
        kind = (get_args(kind) or (kind,))[0]
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    """Choices stand in the help, and not in a column of their own, which would leave little room for it."""
    kind, help_ = _kind_of(field), field.description
    reading: dict[str, Any] = {"metavar": "SIZE"} if kind is ByteSize else {}
    if isinstance(kind, type) and issubclass(kind, Enum):
        help_, reading = f"{help_} One of: {', '.join(each.value for each in kind)}.", {"metavar": "NAME"}
    if kind is Dtype:  # pydantic also knows vLLM's names
        reading["parser"] = str
    default = field.default.value if isinstance(field.default, Enum) else field.default
    shown = False if field.is_required() or default in (None, "", []) or kind in (bool, ByteSize) else str(default)
    option = typer.Option(*spellings(name), help=help_, show_default=shown, rich_help_panel=GROUP_OF[name], **reading)
    is_text = kind is ByteSize or name == "max_model_len"  # these may have a unit
    return _keyword(name, Annotated[(str if is_text else kind) | None, option])


def _keyword(name: str, annotation: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def fail(error: object) -> NoReturn:
    typer.echo(f"error: {error}", err=True)
    raise typer.Exit(1)
