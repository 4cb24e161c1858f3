"""The client's verbs."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any, Self, TypedDict, Unpack

import httpx

from common.api.execute import ExecuteBatch, ExecuteChunk, ExecuteReply
from common.api.fleet import FleetDescription
from common.api.native import Duration, Inference, Message, ModelRef, PriorityName, Progress, Prompt, Sampling, Tokens
from triptych.client.connection import Connection
from triptych.client.errors import ConnectionLostError, TriptychError


class Options(TypedDict, total=False):
    revision: str | None
    sampling: Sampling
    priority: PriorityName
    deadline_s: float | None
    cache_salt: str | None


class Client:
    """Connects at the first request, and again after a connection was lost. It never repeats a request.

    Every failure is a `TriptychError`. Cancelling a call, or closing a stream, cancels its work in the cluster.
    """

    def __init__(self, url: str = "http://127.0.0.1:8000", api_key: str | None = None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._http = httpx.AsyncClient(timeout=httpx.Timeout(None, connect=10), limits=httpx.Limits())
        self._connection: Connection | None = None
        self._connecting = asyncio.Lock()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()
        await self._http.aclose()

    async def generate(self, model: str, prompt: str | Sequence[Message], **options: Unpack[Options]) -> Tokens:
        """A string is continued as it is. Messages pass the model's chat template."""
        (event,) = [event async for event in self._request(_inference(model, prompt, False, options))]
        return Tokens.model_validate(event["Tokens"])

    async def stream(
        self, model: str, prompt: str | Sequence[Message], **options: Unpack[Options]
    ) -> AsyncGenerator[Tokens, None]:
        """The last one is `finished`, and has the usage."""
        async with aclosing(self._request(_inference(model, prompt, True, options))) as events:
            async for event in events:
                yield Tokens.model_validate(event["Tokens"])

    async def describe_fleet(self) -> FleetDescription:
        (event,) = [event async for event in self._request("DescribeFleet")]
        return FleetDescription.model_validate(event["FleetDescription"])

    async def load_model(
        self, name: str, revision: str | None = None, on_progress: Callable[[Progress], object] | None = None
    ) -> None:
        """Returns once this is the name's current revision."""
        async with aclosing(self._request({"LoadModel": {"name": name, "revision": revision}})) as events:
            async for event in events:
                if on_progress and "Progress" in event:
                    on_progress(Progress.model_validate(event["Progress"]))

    async def unload_model(self, name: str, revision: str | None = None) -> None:
        """Returns once its requests have finished and its memory is free."""
        async for _ in self._request({"UnloadModel": {"name": name, "revision": revision}}):
            pass

    async def execute(self, batch: ExecuteBatch) -> ExecuteReply:
        async with self._post(batch, stream=False) as response:
            return ExecuteReply.model_validate_json(await response.aread())

    async def execute_stream(self, batch: ExecuteBatch) -> AsyncGenerator[ExecuteChunk, None]:
        async with self._post(batch, stream=True) as response:
            async for line in response.aiter_lines():
                chunk = ExecuteChunk.model_validate_json(line)
                if chunk.error:
                    raise TriptychError(chunk.error)
                yield chunk

    async def _request(self, kind: object) -> AsyncGenerator[dict[str, Any], None]:
        async with self._connecting:
            if not (self._connection and self._connection.is_open):
                url = f"{self._url.replace('http', 'ws', 1)}/v1/native"
                self._connection = await Connection.open(url, self._headers)
        async with aclosing(self._connection.request(kind)) as events:
            async for event in events:
                yield event

    @asynccontextmanager
    async def _post(self, batch: ExecuteBatch, stream: bool) -> AsyncIterator[httpx.Response]:
        url, body = f"{self._url}/v1/execute", batch.model_dump() | {"stream": stream}
        try:
            async with self._http.stream("POST", url, json=body, headers=self._headers) as response:
                if not response.is_success:
                    await response.aread()
                    raise TriptychError.of_response(response)
                yield response
        except httpx.TransportError as error:
            raise ConnectionLostError(f"{url}: {error!r}") from error


def _inference(model: str, prompt: str | Sequence[Message], stream: bool, options: Options) -> object:
    deadline_s = options.get("deadline_s")
    secs, nanos = divmod(round(max(0, deadline_s or 0) * 1e9), 10**9)
    inference = Inference(
        model=ModelRef(name=model, revision=options.get("revision")),
        prompt=Prompt(Text=prompt) if isinstance(prompt, str) else Prompt(Chat=list(prompt)),
        sampling=options.get("sampling", Sampling()),
        stream=stream,
        priority=options.get("priority"),
        deadline=None if deadline_s is None else Duration(secs=secs, nanos=nanos),
        cache_salt=options.get("cache_salt"),
    )
    return {"Inference": inference.model_dump(exclude_none=True)}
