"""The sweep of the request rate, which finds how many requests a server keeps within latency targets."""

import asyncio
from operator import attrgetter
from typing import Annotated

import httpx
import msgspec

from triptych.bench.client import Client
from triptych.bench.inputs import BenchError, Inputs
from triptych.bench.plan import Sweep

CHAT_TOKENS, PHOTO_TOKENS = 96, 32
ATTAINMENT = 0.9
_DOUBLING_RATES = tuple(2.0**power for power in range(-2, 9))
_HOPELESS = 0.5
_PATIENCE_S = 60  # after the last request's target for its first token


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
    """Arrivals are a Poisson process with the expected count, and the photos lie evenly among the requests."""

    async def is_good(delay_s: float, parts: list[str], is_photo: bool) -> bool:
        await asyncio.sleep(delay_s)
        try:
            async with asyncio.timeout_at(end_s):
                timing = await client.stream(parts, PHOTO_TOKENS if is_photo else CHAT_TOKENS)
                return plan.targets.are_met(timing.ttft_s, timing.worst_gap_s, is_photo)
        except (BenchError, httpx.HTTPError) as error:  # overload may break a request in any way
            errors.append(repr(error))
        except TimeoutError:
            pass
        return False

    errors: list[str] = []
    count, sends, photos = max(1, round(rate * plan.duration_s)), [], []
    for number, delay_s in enumerate(sorted(inputs.random.uniform(0, count / rate) for _ in range(count))):
        is_photo = int((number + 1) * plan.photo_share + 0.5) > int(number * plan.photo_share + 0.5)
        photos += [number] * is_photo
        sends.append(is_good(delay_s, [inputs.photo(), inputs.question()] if is_photo else [inputs.chat()], is_photo))
    end_s = asyncio.get_running_loop().time() + count / rate + plan.targets.photo_ttft_s + _PATIENCE_S
    good = await asyncio.gather(*sends)
    good_photos = sum(good[number] for number in photos)
    return Point(rate, count, sum(good), len(photos), good_photos, len(errors), next(iter(errors), ""))
