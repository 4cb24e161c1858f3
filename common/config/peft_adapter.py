"""A PEFT adapter as a model's source. Each host merges it into its base once, and keeps the result as a folder."""

import fcntl
import logging
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from blake3 import blake3

from common.cache_folder import cache_folder
from common.errors import StartupError

log = logging.getLogger(__name__)

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_SMALL_SUFFIXES = (".json", ".jinja", ".model", ".tiktoken", ".txt", ".py")
_KEPT_FOLDERS = 8


def check_mergeable(name: str, config: dict[str, Any]) -> None:
    if not config.get("base_model_name_or_path"):
        raise StartupError(f"the {ADAPTER_CONFIG} of {name} names no base_model_name_or_path")
    if "num_virtual_tokens" in config or config.get("alora_invocation_tokens"):
        raise StartupError(f"{name} is an adapter that acts on the prompt, so it cannot be merged. A LoRA would work")


def combined_folder(base: Path, adapter: Path, dtype: str | None, trusts_code: bool) -> Path:
    """The base's small files, overlaid by the adapter's, such as its chat template.

    With a `dtype`, also the weights, which are merged in it.
    """
    small = {
        path.name: path
        for folder in (base, adapter)
        for path in sorted(folder.iterdir())
        if path.suffix in _SMALL_SUFFIXES and path.name not in (ADAPTER_CONFIG, "model.safetensors.index.json")
    }
    weights = [adapter / ADAPTER_CONFIG, adapter / ADAPTER_WEIGHTS, *sorted(base.glob("*.safetensors"))]

    def build(folder: Path) -> None:
        if dtype:
            _merge(base, adapter, folder, dtype, trusts_code)
            (folder / "generation_config.json").unlink(missing_ok=True)
        for name, path in small.items():
            if not (dtype and name == "config.json"):  # a merge may have untied the head
                shutil.copyfile(path, folder / name)

    try:
        if dtype:
            return _cached("merged", f"{_fingerprint([*small.values(), *weights])}-{dtype}", build)
        return _cached("overlaid", _fingerprint(small.values()), build)
    except OSError as error:
        raise StartupError(f"cannot merge the adapter in {adapter} into its base: {error}") from error


def _fingerprint(paths: Iterable[Path]) -> str:
    facts = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return blake3(repr(facts).encode()).hexdigest(16)


def _cached(kind: str, name: str, build: Callable[[Path], None]) -> Path:
    """One process builds it, while the others wait. The longest unused folders make room."""
    root = cache_folder() / kind
    root.mkdir(parents=True, exist_ok=True)
    with (root / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / name).exists():
            folders = sorted((path for path in root.iterdir() if path.is_dir()), key=lambda path: -path.stat().st_mtime)
            for stale in (*folders[_KEPT_FOLDERS - 1 :], root / "partial"):
                shutil.rmtree(stale, ignore_errors=True)
            (root / "partial").mkdir()
            build(root / "partial")
            (root / "partial").rename(root / name)
        (root / name).touch()
    return root / name


def _merge(base: Path, adapter: Path, target: Path, dtype: str, trusts_code: bool) -> None:
    """In a process of its own, so that no node is left with the memory of a whole model."""
    if not find_spec("peft"):
        raise StartupError("a PEFT adapter needs the peft package: pip install peft")
    log.warning("merging the adapter in %s into its base, once", adapter)
    command = [sys.executable, "-m", "common.models.merge", *map(str, (base, adapter, target, dtype, int(trusts_code)))]
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2][:400] or f"it ended with status {result.returncode}"
        raise StartupError(f"cannot merge the adapter in {adapter} into its base: {cause}")
