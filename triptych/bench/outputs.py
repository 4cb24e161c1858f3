"""Checks, before any measuring, that its results can be written."""

from importlib.util import find_spec
from pathlib import Path

from triptych.bench.inputs import BenchError

_PLOT_ENDINGS = (".png", ".svg", ".pdf")


def check_outputs(json: Path | None, plot: Path | None) -> None:
    if plot and plot.suffix not in _PLOT_ENDINGS:
        raise BenchError(f"--plot needs a file that ends in {' or '.join(_PLOT_ENDINGS)}")
    if plot and not find_spec("matplotlib"):
        raise BenchError("--plot needs matplotlib: pip install matplotlib")
    for path in filter(None, (json, plot)):
        if not path.parent.is_dir():
            raise BenchError(f"there is no folder {path.parent} to write {path.name} in")
