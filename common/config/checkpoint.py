"""Finds a model's files, in a folder or on the hub, and checks that we can run it."""

import json
import textwrap
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from blake3 import blake3
from huggingface_hub import snapshot_download

from common.config.settings import EngineName, KvSettings, LoadFormat, NodeSettings, Settings
from common.errors import StartupError
from common.identity import ModelId

# `model_type` in config.json, and its adapter module. The launcher reads this without importing torch.
_ADAPTERS = {
    "idefics3": "idefics3",
    "smolvlm": "idefics3",
    "llava": "llava",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl",
    "qwen2_audio": "qwen2_audio",
    "whisper": "whisper",
}
_VLLM_ONLY = ("qwen3_vl_moe",)
_TORCH_TYPES = (*(name for name in _ADAPTERS if name not in _VLLM_ONLY), "llama", "mistral", "qwen2", "qwen3")

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
WEIGHT_FILES = ["model.safetensors", "model-*.safetensors"]  # not `model.fp32-*`, a second copy of them


@dataclass(frozen=True)
class Checkpoint:
    id: ModelId
    folder: Path
    model_type: str

    @property
    def has_tower(self) -> bool:
        return self.model_type in _ADAPTERS

    @property
    def transcribes(self) -> bool:
        """Whether this is an encoder-decoder speech model, which does not chat."""
        return self.model_type == "whisper"

    @property
    def embedding_width(self) -> int:
        """A row holds the language model's input, then what each deepstack level adds to it."""
        levels = getattr(getattr(self.config, "vision_config", None), "deepstack_visual_indexes", ())
        return int(self.config.get_text_config().hidden_size) * (1 + len(levels))

    @property
    def adapter(self) -> str:
        """The module in `common.models` that knows its tower."""
        return _ADAPTERS[self.model_type]

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        path = self.folder / "generation_config.json"
        return dict(json.loads(path.read_bytes())) if path.exists() else {}

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """The tokens at which `generate` stops, or the tokenizer's if the checkpoint names none."""
        from transformers import AutoTokenizer

        ids = self.generation_config.get("eos_token_id")
        if ids is None and (self.folder / "tokenizer.json").exists():
            ids = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False).eos_token_id
        return frozenset([ids] if isinstance(ids, int) else ids or [])

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor

        return AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)


def fetch_as(model: ModelId, settings: Settings, *, weights: bool) -> Checkpoint:
    """The files of `settings.model`, under the name that the registry gives them."""
    checkpoint = fetch_checkpoint(settings, weights=weights)
    if checkpoint.id.revision != model.revision:
        raise StartupError(f"the files in {settings.model} are not those that {model} was loaded from")
    return replace(checkpoint, id=model)


def fetch_checkpoint(settings: Settings, *, weights: bool) -> Checkpoint:
    """The weights come last, so that an unsupported model is refused before they are downloaded."""
    name = settings.model
    if Path(name).is_dir():
        folder = Path(name)
        return Checkpoint(ModelId(name, _folder_revision(folder)), folder, _model_type(settings, folder))
    if name.startswith(("/", ".", "~")):
        raise StartupError(f"{name} is not a folder")
    folder = _download(name, settings.revision, _SMALL_FILES)
    checkpoint = Checkpoint(ModelId(name, folder.name), folder, _model_type(settings, folder))
    if weights and isinstance(settings, NodeSettings) and settings.load_format is not LoadFormat.DUMMY:
        _download(name, checkpoint.id.revision, WEIGHT_FILES)
    return checkpoint


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # the hub client's errors have no common base
        cause = textwrap.shorten(str(error), 400)
        raise StartupError(f"{name} is not a folder, and could not be downloaded: {cause}") from error


def _folder_revision(folder: Path) -> str:
    """A digest of all but the weights, which a router need not have. Nodes compare those themselves."""
    digest = blake3()
    for name in ("config", "preprocessor_config", "video_preprocessor_config", "processor_config", "tokenizer"):
        if (path := folder / f"{name}.json").exists():
            digest.update(path.read_bytes())
    return digest.hexdigest(20)


def _model_type(settings: Settings, folder: Path) -> str:
    name = settings.model
    try:
        config = dict(json.loads((folder / "config.json").read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"cannot read the config.json of {name}: {error}") from error
    model_type = str(config.get("model_type"))
    architecture = f"{', '.join(config.get('architectures') or ['unnamed'])} (model type {model_type})"
    if model_type not in _ADAPTERS and any(key.startswith(("vision_", "audio_", "thinker_")) for key in config):
        raise StartupError(f"{name} has the unsupported architecture {architecture}. Supported: {', '.join(_ADAPTERS)}")
    engine = settings.engine if isinstance(settings, KvSettings) else None  # others do not run the language model
    if engine is EngineName.TORCH and model_type not in _TORCH_TYPES:
        raise StartupError(
            f"{name} has the unsupported architecture {architecture}. "
            f"The torch engine runs {', '.join(_TORCH_TYPES)}; --engine vllm runs more"
        )
    if engine is EngineName.TORCH and config.get("quantization_config"):
        raise StartupError(f"{name} is quantized, which needs --engine vllm")
    if engine is EngineName.VLLM and model_type == "whisper":
        raise StartupError("vLLM cannot hand over the KV of an encoder-decoder model, so Whisper needs --engine torch")
    return model_type
