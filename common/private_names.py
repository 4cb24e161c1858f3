"""Checks at start that a dependency still has the private names that we call, override or replace."""

from importlib import metadata

from common.errors import StartupError

SUPPORTED = {  # as in pyproject.toml
    "nixl": ">=1.5,<1.6",
    "torch": ">=2.11,<2.15",
    "transformers": ">=5.17,<5.28",
    "uvicorn": ">=0.35,<0.59",
    "vllm": ">=0.32,<0.33",
}


def require_names(dependency: str, owner: object, *names: str) -> None:
    """`owner` is a module, class or object of the dependency. To override or assign a lost name would raise nothing."""
    for name in names:
        if not hasattr(owner, name):
            owner_name = getattr(owner, "__name__", type(owner).__name__)
            raise StartupError(
                f"{dependency} {metadata.version(dependency)} has no {owner_name}.{name}, which Triptych relies on. "
                f"Install another version: pip install '{dependency}{SUPPORTED[dependency]}'"
            )
