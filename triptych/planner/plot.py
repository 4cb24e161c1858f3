"""Draws what each kind of layout sustains on more and more devices."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from triptych.planner.sizing import Candidate


def draw(candidates: list[Candidate], rate: float, title: str, path: Path) -> None:
    """The file's ending chooses the format."""
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for each, marker in zip(candidates, "os^v", strict=False):
        devices, rates = [fit.devices for fit in each.curve], [fit.rate for fit in each.curve]
        axes.plot(devices, rates, marker=marker, markersize=4, label=each.kind, clip_on=False)
    axes.axhline(rate, color="gray", linestyle=":", label=f"{rate:.3g} requests/s")
    axes.set(xlabel="Devices", ylabel="Predicted rate on target (requests/s)", ylim=(0, None))
    axes.set_title(title, fontsize="medium", parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
