"""The sweep of the request rate, which finds how many requests a server keeps within latency targets."""

from operator import attrgetter
from typing import Annotated

import msgspec

from common.scheduling.traffic import ATTAINMENT
from triptych.bench.client import Client
from triptych.bench.inputs import Inputs
from triptych.bench.open_loop import Send, offer, traced_send
from triptych.bench.plan import Sweep

CHAT_TOKENS, PHOTO_TOKENS = 96, 32
_DOUBLING_RATES = tuple(2.0**power for power in range(-2, 9))
_HOPELESS = 0.5


class Point(msgspec.Struct):
    rate: float
    """Requests per second."""
    sent: Annotated[int, msgspec.Meta(gt=0)]
    good: int
    photos: int = 0
    """How many of those sent were photos."""
    good_photos: int = 0
    failed: int = 0
    """How many got an error. The other misses were late."""
    first_error: str = ""

    @property
    def attainment(self) -> float:
        return self.good / self.sent

    @property
    def passes(self) -> bool:
        """Photos are so few that they count by themselves too, or a rate could pass although all of them miss."""
        return self.attainment >= ATTAINMENT and self.good_photos >= ATTAINMENT * self.photos

    @property
    def goodput(self) -> float:
        return self.rate * self.attainment


async def sweep(client: Client, inputs: Inputs, plan: Sweep) -> list[Point]:
    points = []
    for rate in sorted(plan.rates) or _DOUBLING_RATES:
        points.append(await _offer(client, inputs, plan, rate))
        if points[-1].failed:
            await client.http.get("/v1/models")  # raises if the server has died, which is no measurement
        if not plan.rates and points[-1].attainment < _HOPELESS:
            break
    return points


def figures(points: list[Point]) -> dict[str, float]:
    best = max((point for point in points if point.passes), key=attrgetter("goodput"), default=None)
    photos = {"sweep_good_photos": best.good_photos / best.photos} if best and best.photos else {}
    return {"sweep_goodput": best.goodput if best else 0} | photos


async def _offer(client: Client, inputs: Inputs, plan: Sweep, rate: float) -> Point:
    """Arrivals are a Poisson process with the expected count."""
    count = max(1, round(rate * plan.duration_s))
    times_s = sorted(inputs.random.uniform(0, count / rate) for _ in range(count))
    outcomes = await offer(client, (_traced if plan.trace else _mixed)(inputs, plan, times_s), plan.targets)
    photos, errors = [each for each in outcomes if each.has_media], [each.error for each in outcomes if each.error]
    good, good_photos = (sum(each.is_good for each in kind) for kind in (outcomes, photos))
    return Point(rate, count, good, len(photos), good_photos, len(errors), next(iter(errors), ""))


def _mixed(inputs: Inputs, plan: Sweep, times_s: list[float]) -> list[Send]:
    """The photos lie evenly among the requests."""
    sends = []
    for number, at_s in enumerate(times_s):
        is_photo = int((number + 1) * plan.photo_share + 0.5) > int(number * plan.photo_share + 0.5)
        parts = [inputs.photo(), inputs.question()] if is_photo else [inputs.chat()]
        sends.append(Send(at_s, parts.copy, PHOTO_TOKENS if is_photo else CHAT_TOKENS, is_photo))
    return sends


def _traced(inputs: Inputs, plan: Sweep, times_s: list[float]) -> list[Send]:
    """From the file's beginning, and from there again with other texts if it is too short."""
    salt, length = inputs.random.random(), len(plan.trace)
    return [traced_send(plan.trace[n % length], at_s, inputs, salt + n // length) for n, at_s in enumerate(times_s)]
