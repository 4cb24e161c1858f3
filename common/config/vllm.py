"""Checks that the tested vLLM is installed, and reads a model's config as that does."""

import os
from importlib import metadata
from pathlib import Path
from typing import Any

from common.errors import StartupError, summary
from common.release import require_extra

_TESTED = "0.32."


def require_vllm(flag: str, *further: str) -> None:
    """Call this before vLLM is imported."""
    require_extra(flag, "vllm", "vllm", *further)
    if not (version := metadata.version("vllm")).startswith(_TESTED):
        raise StartupError(f"{flag} works with vLLM {_TESTED}x, but {version} is installed")


def prepare_family() -> None:
    require_vllm("--family vllm")
    if "VLLM_LOGGING_CONFIG_PATH" not in os.environ:
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def read_config(name: str, folder: Path, trusts_code: bool) -> Any:
    """vLLM has config classes for models that transformers lacks, and finds their language model's under any name."""
    from vllm.transformers_utils.config import get_config

    try:
        config = get_config(folder, trusts_code)
    except Exception as error:  # each model's classes raise their own
        if "trust_remote_code" in str(error) and not trusts_code:
            raise StartupError(
                f"{name} comes with code of its own, which runs only with --trust-remote-code"
            ) from error
        raise StartupError(f"vLLM cannot load the config of {name}: {summary(error)}") from error
    return getattr(config, "thinker_config", config)
