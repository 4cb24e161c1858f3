"""Clients that compare every answer with the undisturbed one, behind a load balancer's rules."""

import asyncio
import json
import signal
import time
from collections import Counter, defaultdict
from contextlib import asynccontextmanager

import httpx

from support.media import picture, user

_CLIENTS, _HANG_S, _DISCONNECT_SHARE = 8, 120, 0.05
_LIST = {"type": "array", "items": {"enum": [1, 20, "x"]}, "minItems": 10, "maxItems": 10}
_STYLES = [
    {},
    {"temperature": 1, "top_p": 0.95, "frequency_penalty": 0.5},
    {"temperature": 1, "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _LIST}}},
    {"temperature": 0.8, "n": 2},
    {"priority": "background"},
    {"priority": "interactive"},
]


class _NotBegunError(Exception):
    """A load balancer would send the request to another router."""


class Traffic:
    def __init__(self, fleet, rng, kinds):
        self.tally, self.problems, self.longest_s = Counter(), [], 0
        self._fleet, self._rng, self._expected = fleet, rng, {}
        self._http = httpx.AsyncClient(timeout=None, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))
        self._bodies = []
        for number in range(kinds):
            parts = [
                "word " * rng.choice([0, 40, 300]),
                *map(picture, rng.sample(range(kinds), rng.choice([0, 0, 1, 2]))),
            ]
            fields = {"seed": number, "stream": number % 4 > 0, **rng.choice(_STYLES)}
            self._bodies.append(fleet.cluster.body(user(*parts, f"{number}?"), rng.choice([1, 8, 30, 90]), **fields))

    async def learn_answers(self):
        for number, body in enumerate(self._bodies):
            self._expected[number] = await self._ask(self._fleet.routers[0], body)

    @asynccontextmanager
    async def running(self):
        is_over = asyncio.Event()

        async def client():
            while not is_over.is_set():
                await self._one(self._rng.randrange(len(self._bodies)))

        clients = [asyncio.create_task(client()) for _ in range(_CLIENTS)]
        try:
            yield
        finally:
            is_over.set()
            await asyncio.gather(*clients)

    async def _one(self, number):
        is_impatient, started_s = self._rng.random() < _DISCONNECT_SHARE, time.monotonic()
        router = self._rng.choice([each for each in self._fleet.routers if each.takes_requests])
        process = router.process
        try:
            async with asyncio.timeout(self._rng.uniform(0, 0.2) if is_impatient else _HANG_S):
                answer = await self._ask(router, self._bodies[number])
        except TimeoutError:
            outcome = "disconnected" if is_impatient else self._problem("hung", number)
        except _NotBegunError:
            outcome = "turned away by a router that was down"
        except httpx.TransportError as error:
            await asyncio.sleep(0.5)
            was_killed = process.poll() == -signal.SIGKILL
            outcome = "lost with their killed router" if was_killed else self._problem("failed", number, error)
        except AssertionError as error:
            outcome = self._problem("failed", number, error)
        else:
            outcome = "right" if answer == self._expected[number] else self._problem("wrong", number, answer)
            self.longest_s = max(self.longest_s, time.monotonic() - started_s)
        self.tally[outcome] += 1

    def _problem(self, outcome, number, detail=""):
        self.problems.append(f"{time.strftime('%X')} request {number} {outcome}: {detail!r}"[:500])
        return outcome

    async def _ask(self, router, body):
        """Tokens, text and finish reason of each choice, and the number of tokens billed."""
        usage = {"stream_options": {"include_usage": True}} if body["stream"] else {}
        try:
            response = await self._http.post(f"http://{router.address}/v1/chat/completions", json=body | usage)
        except httpx.ConnectError:
            raise _NotBegunError from None
        if response.status_code == 503 and "this router is shutting down" in response.text:
            raise _NotBegunError
        assert response.status_code == 200, response.text
        lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: {")]
        choices = defaultdict(lambda: ([], "", None))
        for reply in map(json.loads, lines if body["stream"] else [response.text]):
            assert "error" not in reply, reply
            for choice in reply["choices"]:
                tokens, text, _ = choices[choice["index"]]
                text += choice.get("delta", choice.get("message"))["content"]
                choices[choice["index"]] = tokens + choice.get("token_ids", []), text, choice["finish_reason"]
        return dict(choices), reply["usage"]["total_tokens"]
