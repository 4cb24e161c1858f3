"""Finds the files of a LoRA adapter that is served beside its base, in a folder or on the hub."""

import shutil
import textwrap
from pathlib import Path

from blake3 import blake3
from huggingface_hub import hf_hub_download

from common.config.peft_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from common.errors import StartupError
from common.identity import Adapter

_FILES = ADAPTER_CONFIG, ADAPTER_WEIGHTS  # and never adapter_model.bin, which is a pickle
_READ_BYTES = 1 << 20


def describe_adapter(source: str) -> Adapter:
    folder, revision = _fetch(source, None)
    return Adapter(source, revision, _digest(folder))


def copy_adapter(adapter: Adapter, target: Path) -> None:
    """The copy is known to be this very adapter, whatever becomes of its source."""
    folder, _ = _fetch(adapter.source, adapter.revision)
    for name in _FILES:
        shutil.copyfile(folder / name, target / name)
    if _digest(target) != adapter.digest:
        raise StartupError(f"the files in {adapter.source} are not those that the adapter was loaded from")


def _fetch(source: str, revision: str | None) -> tuple[Path, str | None]:
    """Its folder, and its commit if it is from the hub."""
    if Path(source).is_dir():
        if missing := [name for name in _FILES if not Path(source, name).is_file()]:
            raise StartupError(f"{source} has no {missing[0]}")
        return Path(source), None
    if source.startswith(("/", ".", "~")):
        raise StartupError(f"{source} is not a folder")
    try:
        folder = Path(hf_hub_download(source, ADAPTER_CONFIG, revision=revision)).parent
        hf_hub_download(source, ADAPTER_WEIGHTS, revision=folder.name)
    except Exception as error:  # the hub client's errors have no common base
        cause = textwrap.shorten(str(error), 400)
        raise StartupError(f"{source} is not a folder, and could not be downloaded: {cause}") from error
    return folder, folder.name


def _digest(folder: Path) -> str:
    digest = blake3()
    for name in _FILES:
        with (folder / name).open("rb") as file:
            while chunk := file.read(_READ_BYTES):
                digest.update(chunk)
    return digest.hexdigest(20)
