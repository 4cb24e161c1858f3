"""Makes a command from a settings class. A flag beats a TRIPTYCH_* variable, which beats the TOML file."""

import inspect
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
from common.config.settings import INT8, EngineName, KvSettings, Settings
from common.errors import StartupError
from router.settings import RouterSettings
from triptych.settings import UpSettings

S = TypeVar("S", bound=Settings)

_ALL_KEYS = UpSettings.model_fields.keys() | RouterSettings.model_fields.keys()  # one file serves every command
_SECTIONS = {"models": "registry", "keys": "keys_file"}


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def with_settings(kind: type[S]) -> Callable[[Callable[[S], None]], Callable[..., None]]:
    def decorate(run: Callable[[S], None]) -> Callable[..., None]:
        def command(context: typer.Context, config: Path | None, **flags: Any) -> None:
            try:
                run(with_engine_args(load_settings(kind, flags, config), context.args))
            except StartupError as error:
                fail(error)

        config_option = typer.Option(
            envvar="TRIPTYCH_CONFIG", show_envvar=False, help="TOML file with any of these keys."
        )
        parameters = [_parameter(name, field) for name, field in kind.model_fields.items()]
        parameters.append(_keyword("config", Annotated[Path | None, config_option]))
        parameters.append(_keyword("context", typer.Context))
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        command.__name__, command.__doc__ = run.__name__, run.__doc__
        return command

    return decorate


def load_settings(kind: type[S], flags: dict[str, Any], config: Path | None) -> S:
    from_file = {key: value for key, value in _read_config(config).items() if key in kind.model_fields}
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return kind(**(from_file | EnvSettingsSource(kind)() | given))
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
    if not extra:
        return settings
    if not isinstance(settings, KvSettings) or settings.engine is not EngineName.VLLM:
        raise StartupError(f"no such option: {extra[0]}. See --help; vLLM's options need --engine vllm")
    return settings.model_copy(update={"engine_args": f"{settings.engine_args} {shlex.join(extra)}".strip()})


def _read_config(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    values = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
    for section, setting in _SECTIONS.items():
        if values.pop(section, None) is not None:
            values.setdefault(setting, path)
    if unknown := values.keys() - _ALL_KEYS:
        raise StartupError(f"{path} has unknown keys: {', '.join(sorted(unknown))}")
    return values


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    kind: Any = field.annotation
    if get_origin(kind) is not list:
        kind = (get_args(kind) or (kind,))[0]
    kind = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    default = field.default.value if isinstance(field.default, Enum) else field.default
    shown = False if field.is_required() or default in (None, "") or kind is bool or kind is ByteSize else str(default)
    option = typer.Option(
        flag(name), help=field.description, show_default=shown, metavar="SIZE" if kind is ByteSize else None
    )
    return _keyword(name, Annotated[(str if kind is ByteSize else kind) | None, option])


def _keyword(name: str, annotation: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def fail(error: object) -> NoReturn:
    typer.echo(f"error: {error}", err=True)
    raise typer.Exit(1)
