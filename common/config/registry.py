"""The operator's registry: the `[models]` tables of a TOML file. Clients can load nothing else."""

import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ByteSize, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from common.config.settings import MODEL_NAME, ContextLength, Dtype, LoadFormat, Settings
from common.errors import StartupError

_Name = Annotated[str, Field(min_length=1, max_length=200, pattern=MODEL_NAME)]
_ONLY_LABEL = "default"


class Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", alias_generator=lambda name: name.replace("_", "-"), populate_by_name=True
    )


class Revision(Table):
    source: str = Field(min_length=1)
    revision: str | None = None
    format: Literal["safetensors", "dummy"] = "safetensors"
    dtype: Dtype | None = None
    quantization: str | None = None
    max_model_len: ContextLength | None = None
    kv_cache_size: ByteSize | None = Field(None, gt=0)
    embedding_cache_size: ByteSize | None = Field(None, gt=0)
    gpu_memory_share: float | None = Field(None, gt=0, le=1)
    engine_args: str | None = None

    @property
    def node_settings(self) -> dict[str, str]:
        values = self.model_dump(exclude={"source", "revision", "format"}, exclude_none=True)
        values["load_format"] = LoadFormat.DUMMY if self.format == "dummy" else LoadFormat.AUTO
        return {name: str(value) for name, value in values.items()}


class Model(Table):
    revisions: dict[_Name, Revision] = Field(min_length=1)
    default: str | None = None
    load: bool = False

    @property
    def default_label(self) -> str:
        return self.default or list(self.revisions)[-1]

    @model_validator(mode="before")
    @classmethod
    def _with_one_revision(cls, table: Any) -> Any:
        if not isinstance(table, dict) or "revisions" in table:
            return table
        own = {key: value for key, value in table.items() if key in cls.model_fields}
        return own | {"revisions": {_ONLY_LABEL: {key: value for key, value in table.items() if key not in own}}}

    @model_validator(mode="after")
    def _has_default(self) -> Self:
        if self.default_label not in self.revisions:
            raise ValueError(f"the default {self.default!r} is not among its revisions")
        return self


T = TypeVar("T", bound=Table)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path} as UTF-8 TOML: {error}") from error


def read_tables(path: Path | None, section: str, kind: type[T]) -> dict[str, T]:
    tables = read_toml(path).get(section, {}) if path else {}
    try:
        return TypeAdapter(dict[_Name, kind]).validate_python(tables)  # type: ignore[valid-type]
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, (section, *each['loc'])))}: {_problem(each, kind)}" for each in error.errors())
        raise StartupError(f"{path}: {'; '.join(problems)}") from error


def _problem(error: Mapping[str, Any], kind: type[Table]) -> str:
    if error["type"] != "extra_forbidden":
        return str(error["msg"])
    known = [*kind.model_fields, *(Revision.model_fields if kind is Model else ())]
    key = str(error["loc"][-1]).replace("-", "_")
    if key in known:
        return "this key belongs in the table of a revision if the model has several, or else in the model's own"
    return "there is no such key" + "".join(f". Did you mean {each}?" for each in get_close_matches(key, known, n=1))


def read_registry(path: Path | None) -> dict[str, Model]:
    return read_tables(path, "models", Model)


def serves_own_model(settings: Settings) -> bool:
    """The default of `--model` gives way to a registry that names models to load at start."""
    if "model" in settings.model_fields_set:
        return bool(settings.model)
    return not any(model.load for model in read_registry(settings.registry).values())
