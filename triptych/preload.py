"""The fork server of `triptych up`, which imports torch, transformers and the nodes' code once for all processes."""

import gc
import os
import sys
from contextlib import suppress
from importlib import import_module

from common.cache_folder import code_digest
from common.supervisor import fork_server
from triptych.import_shortcuts import import_losses_without_scipy, import_models_with_one_scan

_MODULES = "triptych.cli", "triptych.nodes"  # what only the router needs, it imports while the nodes load
_ON_FIRST_USE = (
    "transformers.image_processing_backends",
    "transformers.models.auto.processing_auto",
)
"""What several processes would each import while they load. Another release may not have them."""


def start() -> None:
    """Unless it is running. It gets none of our settings, as they include the router's keys."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRIPTYCH_")}
    fork_server.spawn([sys.executable, "-P", "-m", __name__], environment | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"})


def serve() -> None:
    fork_server.end_with_parent()
    gc.disable()  # imports make next to no garbage
    code_digest()  # of the code that the forks will run, also after an upgrade has replaced its files
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import that looks for a GPU would start CUDA
    import_models_with_one_scan()
    import_losses_without_scipy()
    for module in _MODULES:
        import_module(module)
    for module in _ON_FIRST_USE:
        with suppress(ImportError):
            import_module(module)
    fork_server.serve(import_module("triptych.cli").run_command)


if __name__ == "__main__":
    serve()
