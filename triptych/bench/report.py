"""A run's result, as stored in JSON and as a side-by-side table."""

from pathlib import Path

import msgspec
from rich.table import Table
from rich.text import Text

from triptych.bench.goodput import Point
from triptych.bench.inputs import BenchError

ROWS = {  # figure: title, format, whether more is better
    "cold_image_ttft_s": ("Cold image TTFT", "{:.3g} s", False),
    "seen_image_ttft_s": ("Seen image TTFT", "{:.3g} s", False),
    "follow_up_ttft_s": ("Follow-up TTFT", "{:.3g} s", False),
    "cold_video_ttft_s": ("Cold video TTFT", "{:.3g} s", False),
    "video_follow_up_ttft_s": ("Video follow-up TTFT", "{:.3g} s", False),
    "changed_screenshot_ttft_s": ("Changed screenshot TTFT", "{:.3g} s", False),
    "later_turn_ttft_s": ("Later turn TTFT", "{:.3g} s", False),
    "decode_1_tokens_per_s": ("Decode, 1 stream", "{:.1f} tok/s", True),
    "decode_16_tokens_per_s": ("Decode, 16 streams", "{:.1f} tok/s", True),
    "mixed_worst_chat_ttft_s": ("Mixed: worst chat TTFT", "{:.3g} s", False),
    "mixed_worst_chat_gap_s": ("Mixed: worst chat gap", "{:.3g} s", False),
    "mixed_photo_ttft_s": ("Mixed: median photo TTFT", "{:.3g} s", False),
    "mixed_worst_photo_ttft_s": ("Mixed: worst photo TTFT", "{:.3g} s", False),
    "mixed_goodput": ("Mixed: goodput", "{:.2f}", True),
    "sweep_goodput": ("Sweep: goodput, 90% on target", "{:.3g} req/s", True),
    "sweep_good_photos": ("Sweep: photos on target at that rate", "{:.0%}", True),
    "replay_sent": ("Replay: requests", "{:.0f}", True),
    "replay_failed": ("Replay: failed", "{:.0f}", False),
    "replay_on_target": ("Replay: on target", "{:.1%}", True),
    "replay_media_on_target": ("Replay: on target, of those with media", "{:.1%}", True),
    "replay_goodput": ("Replay: goodput", "{:.3g} req/s", True),
    "replay_ttft_s": ("Replay: median TTFT", "{:.3g} s", False),
    "replay_gap_s": ("Replay: median of each stream's worst gap", "{:.3g} s", False),
    "priority_idle_chat_ttft_s": ("Priority: idle chat TTFT", "{:.3g} s", False),
    "prefill_step_s": ("Priority: a prefill step", "{:.3g} s", False),
    "priority_chat_ttft_s": ("Priority: median chat TTFT", "{:.3g} s", False),
    "priority_p95_chat_ttft_s": ("Priority: p95 chat TTFT", "{:.3g} s", False),
    "priority_worst_chat_ttft_s": ("Priority: worst chat TTFT", "{:.3g} s", False),
    "priority_idle_photo_ttft_s": ("Priority: idle photo TTFT", "{:.3g} s", False),
    "encode_step_s": ("Priority: an encode step", "{:.3g} s", False),
    "priority_worst_photo_ttft_s": ("Priority: worst photo TTFT", "{:.3g} s", False),
    "priority_background_finished": ("Priority: Background finished", "{:.0f}", True),
    "deadline_offered": ("Deadline: requests", "{:.0f}", True),
    "deadline_refused": ("Deadline: refused", "{:.1%}", False),
    "deadline_met": ("Deadline: met, of admitted", "{:.1%}", True),
    "deadline_goodput": ("Deadline: met, of capacity", "{:.1%}", True),
    "flood_photos": ("Flood: Background photos", "{:.0f}", True),
    "flood_refused": ("Flood: refused", "{:.1%}", False),
    "flood_worst_gap_s": ("Flood: worst gap of a stream", "{:.3g} s", False),
    "flood_idle_chat_ttft_s": ("Flood: idle chat TTFT", "{:.3g} s", False),
    "flood_step_s": ("Flood: a prefill step", "{:.3g} s", False),
    "flood_chat_ttft_s": ("Flood: median chat TTFT", "{:.3g} s", False),
    "flood_worst_chat_ttft_s": ("Flood: worst chat TTFT", "{:.3g} s", False),
    "flood_photos_admitted": ("Flood: Interactive photos admitted", "{:.0%}", True),
}


class Result(msgspec.Struct):
    label: str
    model: str
    seed: int
    figures: dict[str, float]
    sweep: list[Point] = []
    sweep_plan: str = ""


def read(path: Path) -> list[Result]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[Result])
    except msgspec.DecodeError as error:
        raise BenchError(f"{path} is not what --json writes: {error}") from error


def write(results: list[Result], path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")


def differences(results: list[Result]) -> list[str]:
    """What makes their figures unfit to be compared."""
    conditions = {
        "models": {result.model for result in results},
        "seeds": {str(result.seed) for result in results},
        "sweeps": {result.sweep_plan for result in results if result.sweep_plan},
    }
    return [f"the {name} differ: {' | '.join(sorted(seen))}" for name, seen in conditions.items() if len(seen) > 1]


def times_better(figure: str, ours: float | None, theirs: float | None) -> float | None:
    return None if not ours or not theirs else ours / theirs if ROWS[figure][2] else theirs / ours


def table(results: list[Result]) -> Table:
    """One column per result. Beside each other's figure stands how many times better the first is."""
    out = Table("Figure")
    for result in results:
        out.add_column(Text(result.label), justify="right")
    for name, (title, template, _) in ROWS.items():
        values = [result.figures.get(name) for result in results]
        cells = ["-" if value is None else template.format(value) for value in values]
        for i, other in enumerate(values[1:], start=1):
            if ratio := times_better(name, values[0], other):
                cells[i] += f" ({ratio:.2f}x)"
                out.caption = Text(f"In brackets: how many times better {results[0].label} is")
        if any(value is not None for value in values):
            out.add_row(title, *cells)
    return out


def sweep_table(result: Result) -> Table:
    out = Table("Requests/s", "Sent", "On target", "Late", "Failed", "Photos on target", title=Text(result.label))
    for point in result.sweep:
        counts = point.sent, point.good, point.sent - point.good - point.failed, point.failed
        out.add_row(f"{point.rate:g}", *map(str, counts), f"{point.good_photos} of {point.photos}")
    notes = [f"First error: {point.first_error}" for point in result.sweep if point.failed][:1]
    if result.sweep[-1].passes:
        notes.append("The highest rate passed, so the server may sustain more.")
    out.caption = Text("\n".join(notes))
    return out
