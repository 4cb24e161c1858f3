"""What this installation knows of itself."""

import shlex
from functools import cache
from importlib import metadata
from importlib.util import find_spec

from common.errors import StartupError


@cache
def release() -> str:
    return metadata.version("triptych")


def require_extra(purpose: str, extra: str, *modules: str) -> None:
    """The hint names the extra's own packages, since Triptych is in no package index."""
    if not all(map(find_spec, modules)):
        requirements = (each.partition(";") for each in metadata.requires("triptych") or ())
        packages = [
            package.strip() for package, _, marker in requirements if extra in marker.replace('"', "'").split("'")
        ]
        raise StartupError(f"{purpose} needs the extra {extra}: pip install {shlex.join(packages)}")
