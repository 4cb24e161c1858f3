"""Sends a batch's requests: as many at once as keep the cluster busy, and each until it has a result."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import httpx

from common.api.fleet import FleetDescription
from common.errors import StartupError
from triptych.batch.jobs import Job
from triptych.batch.results import Results

_LEAST, _MOST, _GROWTH = 8, 512, 1.5
_POLL_S, _LONGEST_DELAY_S = 0.5, 10
_PASSING = 408, 429, 502, 503, 504


class Runner:
    def __init__(
        self,
        http: httpx.AsyncClient,
        results: Results,
        concurrency: int | None,
        patience_s: float,
        show: Callable[[str], None],
    ) -> None:
        """`show` is called often, with what the batch is waiting for, if anything."""
        self._http, self._results, self._show = http, results, show
        self._is_fixed, self._limit = bool(concurrency), float(concurrency or _LEAST)
        self._patience_s, self._answered_s = patience_s, time.monotonic()
        self._in_flight = 0
        self._has_room = asyncio.Event()
        self._obstacle = ""

    async def run(self, jobs: Iterable[Job]) -> None:
        """Raises StartupError if the cluster refuses the key, or answers nothing for too long."""
        try:
            async with asyncio.TaskGroup() as chores:
                watching = chores.create_task(self._watch())
                await self._send_all(jobs)
                watching.cancel()
        except* (StartupError, OSError) as errors:
            error: BaseException = errors
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise error from None

    async def _send_all(self, jobs: Iterable[Job]) -> None:
        async with asyncio.TaskGroup() as tasks:
            for job in jobs:
                while self._in_flight >= self._limit:
                    self._has_room.clear()
                    await self._has_room.wait()
                self._in_flight += 1
                tasks.create_task(self._finish(job))
                await asyncio.sleep(0)

    async def _finish(self, job: Job) -> None:
        try:
            content = job.content()
        except (ValueError, OSError) as error:
            self._results.add(job, None, {"code": "invalid_request", "message": str(error)})
        else:
            self._results.add(job, *await self._send(job, content))
        self._in_flight -= 1
        self._has_room.set()

    async def _send(self, job: Job, content: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str] | None]:
        """A full or absent cluster is not the request's fault, so it waits."""
        delay_s = _POLL_S
        while True:
            try:
                response = await self._http.post(job.route, **content)
            except httpx.TransportError as failure:
                obstacle = f"no answer from {self._http.base_url}: {failure!r}"
            else:
                body, error = _read(response)
                if response.status_code == 401:
                    raise StartupError(f"the cluster refuses the key: {body}")
                if (
                    not error
                    or response.status_code not in _PASSING
                    or response.headers.get("x-should-retry") == "false"
                ):
                    self._answered_s, self._obstacle = time.monotonic(), ""
                    facts = {"status_code": response.status_code, "request_id": response.headers.get("x-request-id")}
                    return facts | {"body": body}, error
                obstacle = error["message"]
            self._note_obstacle(obstacle)
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, _LONGEST_DELAY_S)

    def _note_obstacle(self, obstacle: str) -> None:
        if not self._obstacle:  # a slow request has not used any patience up
            self._answered_s = time.monotonic()
        self._obstacle = obstacle
        if time.monotonic() - self._answered_s > self._patience_s:
            raise StartupError(f"no request has had a result for {self._patience_s:g} s: {obstacle}")
        if not self._is_fixed:
            self._limit = max(_LEAST, self._limit - 1)

    async def _watch(self) -> None:
        """More are sent until some node has a queue. A longer queue would only hold the router's memory."""
        while True:
            self._show(self._obstacle)
            await asyncio.sleep(_POLL_S)
            if self._is_fixed or self._obstacle or self._in_flight < self._limit:
                continue
            with suppress(httpx.HTTPError, ValueError):
                reply = (await self._http.get("/v1/fleet", timeout=_LONGEST_DELAY_S)).raise_for_status()
                nodes = FleetDescription.model_validate_json(reply.content).nodes
                if sum(node.waiting for node in nodes) > len(nodes):
                    self._limit = max(_LEAST, self._limit - 1)
                elif 2 * sum(node.running for node in nodes) >= self._in_flight:  # else they wait in the router
                    self._limit = min(_MOST, self._limit * _GROWTH)
                    self._has_room.set()


def _read(response: httpx.Response) -> tuple[Any, dict[str, str] | None]:
    """The body, and the error if it is one."""
    try:
        body = response.json()
    except ValueError:
        body = response.text
    if response.is_success:
        return body, None
    error = body.get("error") if isinstance(body, dict) else None
    error = error if isinstance(error, dict) else {}
    code = error.get("code") or error.get("type") or response.status_code
    return body, {"code": str(code), "message": error.get("message") or f"status {response.status_code}"}
