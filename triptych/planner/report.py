"""Puts a plan into words."""

from collections.abc import Iterator
from statistics import fmean

from rich.table import Table

from common.scheduling.traffic import ATTAINMENT, RequestClass, Targets, Traffic, merged
from router.balance.capacity import CapacityModel
from router.balance.measurements import Measurements
from router.balance.search import MOST_DEVICES, SPARE, WORTH_SEPARATING
from triptych.planner.sizing import Candidate, Fit

_CALIBRATED_TOKENS, _MUCH_LONGER = 256, 2


def verdict(model: CapacityModel, targets: Targets, candidates: list[Candidate]) -> str:
    fitting = [(each.needed, each) for each in candidates if each.needed]
    if not fitting:
        return f"No fleet of up to {MOST_DEVICES:,} such devices meets these targets. {_obstacle(model, targets)}"
    fit, best = fitting[0]
    for other_fit, other in fitting[1:]:
        is_faster = other_fit.devices == fit.devices and other_fit.rate > WORTH_SEPARATING * fit.rate
        if other_fit.devices < fit.devices or is_faster:
            fit, best = other_fit, other
    answer = f"{_number(model.rate)} requests/s need {_devices(fit.devices)}, as {fit.layout}."
    colocated = candidates[0].needed
    if best is candidates[0]:
        return f"{answer} Separating the stages is not worth it."
    if colocated is None:
        return f"{answer} Separating is needed: colocated devices do not meet these targets."
    if colocated.devices == fit.devices:
        return f"{answer} Separating saves no device, but sustains {fit.rate / colocated.rate:.2f} times as much."
    return f"{answer} Separating is worth it: colocated, they need {colocated.devices}."


def context_caveat(served: Traffic, planned: Traffic) -> str | None:
    """Steps cost more with longer contexts, and the nodes know only what their own have cost."""
    known = max(_CALIBRATED_TOKENS, _usual_context(served) if served else 0)
    if (wanted := _usual_context(planned)) <= _MUCH_LONGER * known:
        return None
    return (
        f"But this may be far too few: the costs are from contexts of up to about {known:,.0f} tokens, and these have "
        f"{wanted:,.0f}. Replay some of the file with `triptych bench --traffic`, and plan again."
    )


def _usual_context(traffic: Traffic) -> float:
    return fmean([each.prompt_tokens for each in traffic], [each.rate * each.new_tokens for each in traffic])


def table(candidates: list[Candidate]) -> Table:
    out = Table("", box=None, pad_edge=False)
    for each in candidates:
        out.add_column(each.kind, justify="right")
    needed, given = [each.needed for each in candidates], [each.given for each in candidates]
    out.add_row("Devices needed", *(str(fit.devices) if fit else "-" for fit in needed))
    out.add_row("  as", *map(_layout, needed))
    out.add_row("  sustaining, requests/s", *map(_rate, needed))
    out.add_row(f"On {_devices(given[0].devices)}, requests/s", *map(_rate, given))
    out.add_row("  as", *map(_layout, given))
    return out


def assumptions(model: CapacityModel, targets: Targets, measured: Measurements, source: str) -> Iterator[str]:
    costs, has_media = model.costs, any(each.has_media for each in model.traffic)
    yield (
        f"{ATTAINMENT:.0%} of the requests must get their first token within {targets.ttft_s:g} s"
        f"{f' ({targets.media_ttft_s:g} s with media)' * has_media}, and have no gap over {targets.gap_s:g} s."
    )
    yield f"The traffic is {source}:"
    yield from (f"  {each.rate / model.rate:.1%} have {_sizes(each)}" for each in merged(model.traffic))
    yield f"Every device is like the {measured.device} that serves {measured.model} now:"
    if has_media:
        yield f"  encoding takes {_ms(costs.row_s)} for each row"
    for name, cost, unit in (("prefill", costs.prompt, "token"), ("decode", costs.stream, "stream")):
        measured_up_to = f"measured up to {cost.largest:,}"
        yield f"  a {name} step takes {_ms(cost.fixed_s)}, and {_ms(cost.unit_s)} for each {unit} ({measured_up_to})"
    yield f"  a stream's cost is reckoned for a context of {costs.stream.context:,.0f} tokens"
    yield f"  it holds {costs.kv_tokens:,} tokens and {costs.max_batch} streams"
    yield f"  a hand-off takes {_ms(costs.handoff_s)}"
    yield "Requests arrive at random and at a steady rate. No device is spare for a burst or a fault."
    yield f"For the margin that autoscaling keeps, plan with --rate {SPARE * model.rate:g}."
    yield "Routers, their reading of media and the network are no bottleneck. E is encode, P prefill and D decode."


def _obstacle(model: CapacityModel, targets: Targets) -> str:
    if (step_s := model.costs.stream.seconds(1)) > targets.gap_s:
        return f"One token takes {step_s:.3g} s even alone."
    for each in model.traffic:
        if (idle_s := model.idle_ttft_s(each, MOST_DEVICES)) > targets.first_token_s(each.has_media):
            return f"Even on an idle fleet, the first token takes {idle_s:.3g} s with {_sizes(each)}."
    return "Lower the rate, or widen the targets."


def _sizes(request: RequestClass) -> str:
    media = f" ({request.rows:,.0f} rows to encode, in {request.pieces:.3g} piece(s))" if request.has_media else ""
    prompt = f"{request.prompt_tokens:,.0f} prompt tokens{media}, {request.new_tokens:,.0f} of them not cached"
    return f"{prompt}, and {request.output_tokens:,.0f} output tokens"


def _devices(count: int) -> str:
    return f"{count} device{'s' * (count != 1)}"


def _layout(fit: Fit | None) -> str:
    return fit.layout if fit and fit.rate else "-"


def _rate(fit: Fit | None) -> str:
    return _number(fit.rate) if fit else "-"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _ms(time_s: float) -> str:
    return f"{1000 * time_s:.3g} ms"
