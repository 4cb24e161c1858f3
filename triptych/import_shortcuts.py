"""Skips two slow parts of transformers' import that change nothing. Each saves about half a second."""

import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any


def import_models_with_one_scan() -> None:
    """`transformers` reads the source of every model to list its names, and `transformers.models` would again."""
    utilities: Any = import_module("transformers.utils.import_utils")
    scan = getattr(utilities, "create_import_structure_from_path", None)
    if not scan or "transformers.models" in sys.modules:
        return
    folder = Path(utilities.__file__).parents[1] / "models"
    structure = scan(folder)  # cached under this spelling of the path
    utilities.create_import_structure_from_path = lambda path: structure if Path(path).parent == folder else scan(path)
    try:
        import_module("transformers.models")
    finally:
        utilities.create_import_structure_from_path = scan


def import_losses_without_scipy() -> None:
    """The training losses import SciPy's optimizers for one function, which now does that when it is called."""

    def linear_sum_assignment(*arguments: Any, **named: Any) -> Any:
        return import_module("scipy.optimize").linear_sum_assignment(*arguments, **named)

    stand_in = ModuleType("scipy.optimize")
    vars(stand_in)["linear_sum_assignment"] = linear_sum_assignment
    if sys.modules.setdefault(stand_in.__name__, stand_in) is stand_in:
        with suppress(ImportError):
            import_module("transformers.loss.loss_utils")
        del sys.modules[stand_in.__name__]
