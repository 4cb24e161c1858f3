"""Finds a model's files, in a folder or on the hub."""

import glob
import json
import re
import textwrap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from blake3 import blake3
from huggingface_hub import get_cached_repo_tree, snapshot_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError

from common.config.architecture import VLLM, Architecture
from common.config.peft_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, check_mergeable, combined_folder
from common.config.settings import Dtype, EngineName, FamilyChoice, KvSettings, LoadFormat, NodeSettings, Settings
from common.config.vllm import prepare_family, read_config
from common.errors import StartupError, summary
from common.identity import ModelId

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
_COMMIT = re.compile("[0-9a-f]{40}")
_WEIGHT_FILES = ["model.safetensors", "model-*.safetensors"]  # not `model.fp32-*`, a second copy of them


@dataclass(frozen=True)
class Checkpoint:
    id: ModelId
    folder: Path
    architecture: Architecture
    trusts_code: bool = False
    adapted: tuple[Path, Path] | None = None
    """For a PEFT adapter, its base's folder and its own."""

    @property
    def weight_patterns(self) -> list[str]:
        """An index may give its shards any names, as Qwen3.5's does."""
        index = self.folder / "model.safetensors.index.json"
        shards = _read_json(self.id.name, index).get("weight_map", {}).values() if index.exists() else ()
        return [*_WEIGHT_FILES, *{glob.escape(Path(shard).name) for shard in shards}]

    @property
    def weight_paths(self) -> list[Path]:
        return sorted({path for pattern in self.weight_patterns for path in self.folder.glob(pattern)})

    @property
    def step_parameters(self) -> int:
        """Roughly how many the language model reads for a token, by the rule of thumb for a transformer's layers."""
        text = self.config.get_text_config()
        layers, vocabulary = getattr(text, "num_hidden_layers", 0), getattr(text, "vocab_size", 0)
        return int(12 * layers * text.hidden_size**2 + vocabulary * text.hidden_size) if layers else 0

    @property
    def has_tower(self) -> bool:
        return self.architecture.family is not None

    @property
    def transcribes(self) -> bool:
        """Whether this is an encoder-decoder speech model, which does not chat."""
        return self.architecture.model_type == "whisper"

    @property
    def embedding_width(self) -> int:
        """A row holds the language model's input, then what each deepstack level adds to it."""
        levels = getattr(getattr(self.config, "vision_config", None), "deepstack_visual_indexes", None) or ()
        return int(self.config.get_text_config().hidden_size) * (1 + len(levels))

    @cached_property
    def config(self) -> Any:
        from transformers import CONFIG_MAPPING, AutoConfig, __version__

        if self.architecture.family == VLLM:
            return read_config(self.id.name, self.folder, self.trusts_code)
        if self.architecture.model_type not in CONFIG_MAPPING and not self.trusts_code:
            raise StartupError(
                f"transformers {__version__} does not know {self.architecture.name}, the architecture of "
                f"{self.id.name}. Use a version of the model that was converted for transformers, often named -hf, "
                "--trust-remote-code if it comes with code of its own, or --engine vllm --family vllm if vLLM has it"
            )
        config = self._load("config", AutoConfig)
        return getattr(config, "thinker_config", config)  # the rest of an omni model only speaks its text

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        path = self.folder / "generation_config.json"
        return dict(json.loads(path.read_bytes())) if path.exists() else {}

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """The tokens at which `generate` stops, and the tokenizer's if the generation config names none."""
        named = [self.generation_config.get("eos_token_id")]
        if not self.generation_config:
            named += (getattr(each, "eos_token_id", None) for each in (self.config, self.config.get_text_config()))
        if named[0] is None and (self.folder / "tokenizer.json").exists():
            named.append(self.load_tokenizer().eos_token_id)
        return frozenset(token for ids in named for token in ([ids] if isinstance(ids, int) else ids or []))

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor

        return self._load("processor", AutoProcessor)

    def load_image_processor(self) -> Any:
        """Unlike the whole processor, it comes without a tokenizer."""
        from transformers import AutoImageProcessor

        return self._load("image processor", AutoImageProcessor)

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return self._load("tokenizer", AutoTokenizer)

    def _load(self, what: str, auto_class: Any) -> Any:
        try:
            return auto_class.from_pretrained(self.folder, trust_remote_code=self.trusts_code)
        except Exception as error:  # each model's classes raise their own
            raise StartupError(f"transformers cannot load the {what} of {self.id.name}: {summary(error)}") from error


Check = Callable[[Checkpoint], object]


def fetch_as(model: ModelId, settings: Settings, *, weights: bool, check: Check | None = None) -> Checkpoint:
    """The files of `settings.model`, under the name that the registry gives them."""
    checkpoint = fetch_checkpoint(settings, weights=weights, check=check)
    if checkpoint.id.revision != model.revision:
        raise StartupError(f"the files in {settings.model} are not those that {model} was loaded from")
    return replace(checkpoint, id=model)


def fetch_checkpoint(
    settings: Settings, *, weights: bool, check: Check | None = None, merges: bool = True
) -> Checkpoint:
    """The weights come last, so that `check` can refuse a model before they are downloaded.

    Without `merges`, the weights of an adapter and its base stay in their own folders.
    """
    name = settings.model
    folder, revision = _fetch_small_files(name, settings.revision, settings.trust_remote_code)
    if (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists():
        return _fetch_with_adapter(settings, folder, revision, weights, check, merges)
    architecture = Architecture.of(_read_json(name, folder / "config.json"), settings.family is FamilyChoice.GENERAL)
    if settings.family is FamilyChoice.VLLM:
        prepare_family()
        architecture = replace(architecture, family=VLLM, is_tuned=False)
    checkpoint = Checkpoint(
        ModelId(settings.served_model_name or name, revision), folder, architecture, settings.trust_remote_code
    )
    _check_engine(settings, checkpoint)
    if check:
        check(checkpoint)
    if weights and _needs_weights(settings) and not Path(name).is_dir():
        _download(name, revision, checkpoint.weight_patterns)
    return checkpoint


def _fetch_with_adapter(
    settings: Settings, folder: Path, revision: str, weights: bool, check: Check | None, merges: bool
) -> Checkpoint:
    """A PEFT adapter stands for its base model, with the adapter merged into the weights."""
    name, config = settings.model, _read_json(settings.model, folder / ADAPTER_CONFIG)
    check_mergeable(name, config)
    source = {"model": config["base_model_name_or_path"], "revision": config.get("revision")}
    base = fetch_checkpoint(settings.model_copy(update=source), weights=weights, check=check)
    model = ModelId(settings.served_model_name or name, blake3(f"{revision} {base.id.revision}".encode()).hexdigest(20))
    dtype = None
    if weights and isinstance(settings, NodeSettings) and _needs_weights(settings):
        if not Path(name).is_dir():
            _download(name, revision, [ADAPTER_WEIGHTS])
        if merges:  # the base's own dtype would round away much of the adapter
            dtype = Dtype.FLOAT32 if settings.dtype is Dtype.FLOAT32 else Dtype.AUTO
    combined = combined_folder(base.folder, folder, dtype, base.trusts_code)
    return replace(base, id=model, folder=combined, adapted=(base.folder, folder))


def _needs_weights(settings: Settings) -> bool:
    return isinstance(settings, NodeSettings) and settings.load_format is not LoadFormat.DUMMY


def _fetch_small_files(name: str, revision: str | None, with_code: bool) -> tuple[Path, str]:
    if Path(name).is_dir():
        return Path(name), _folder_revision(Path(name))
    if name.startswith(("/", ".", "~")):
        raise StartupError(f"{name} is not a folder")
    folder = _download(name, revision, [*_SMALL_FILES, "*.py"] if with_code else _SMALL_FILES)
    return folder, folder.name


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    """A commit never changes, so the hub hears nothing of one whose files are all cached."""
    download = partial(snapshot_download, name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")
    try:
        if revision and _COMMIT.fullmatch(revision):
            with suppress(CachedRepoTreeNotFoundError, LocalEntryNotFoundError):
                get_cached_repo_tree(name, revision=revision)  # without this list, a part would pass for the whole
                return Path(download(local_files_only=True))
        return Path(download())
    except Exception as error:  # the hub client's errors have no common base
        cause = textwrap.shorten(str(error), 400)
        raise StartupError(f"{name} is not a folder, and could not be downloaded: {cause}") from error


def _folder_revision(folder: Path) -> str:
    """A digest of all but the weights, which a router need not have. Nodes compare those themselves."""
    digest = blake3()
    names = "config", "preprocessor_config", "video_preprocessor_config", "processor_config", "tokenizer"
    for path in (*(folder / f"{name}.json" for name in names), folder / ADAPTER_CONFIG, *sorted(folder.glob("*.py"))):
        if path.exists():
            digest.update(path.read_bytes())
    return digest.hexdigest(20)


def _read_json(model: str, path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"cannot read the {path.name} of {model}: {error}") from error


def _check_engine(settings: Settings, checkpoint: Checkpoint) -> None:
    engine = settings.engine if isinstance(settings, KvSettings) else None  # others do not run the language model
    if engine is EngineName.TORCH and checkpoint.architecture.is_quantized:
        raise StartupError(f"{settings.model} is quantized, which needs --engine vllm")
    if engine is EngineName.TORCH and checkpoint.architecture.family == VLLM:
        raise StartupError("--family vllm needs --engine vllm")
    if engine is EngineName.VLLM and checkpoint.transcribes:
        raise StartupError("vLLM cannot hand over the KV of an encoder-decoder model, so Whisper needs --engine torch")
