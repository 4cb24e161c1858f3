"""Draws the sweeps of several results together."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, NullLocator, PercentFormatter

from common.scheduling.traffic import ATTAINMENT
from triptych.bench.report import Result


def draw(results: list[Result], path: Path) -> None:
    """The file's ending chooses the format."""
    figure = Figure((9, 3.8), layout="constrained")
    goodput, attainment = figure.subplots(1, 2, sharex=True)
    conditions = dict.fromkeys(f"{result.model}\n{result.sweep_plan}" for result in results)
    figure.suptitle("\n".join(conditions), fontsize="medium", parse_math=False)
    lines = []
    for result in results:
        rates = [point.rate for point in result.sweep]
        lines += goodput.plot(rates, [point.goodput for point in result.sweep], "o-", clip_on=False)
        attainment.plot(rates, [point.attainment for point in result.sweep], "o-", clip_on=False)
    for text in goodput.legend(lines, [result.label for result in results]).get_texts():
        text.set_parse_math(False)
    goodput.set(ylabel="Goodput (requests/s)", ylim=(0, None))
    attainment.set(ylabel="Requests within the targets", ylim=(0, 1.05))
    attainment.axhline(ATTAINMENT, color="gray", linestyle=":", label=f"a rate passes from {ATTAINMENT:.0%}")
    attainment.legend()
    attainment.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (goodput, attainment):
        axes.set_xlabel("Offered (requests/s)")
        axes.set_xscale("log", base=2)
        axes.set_xticks(sorted({point.rate for result in results for point in result.sweep}))
        axes.xaxis.set(major_formatter=FormatStrFormatter("%g"), minor_locator=NullLocator())
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)
