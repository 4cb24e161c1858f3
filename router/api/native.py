"""The WebSocket `/v1/native`. Many requests share a connection, and each gets exactly one last event."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from common.api.fields import Usage
from common.api.native import DEFAULT_MAX_TOKENS, Failure, Inference, ModelRef, Tokens
from router.api.body_limits import BodyLimits
from router.api.errors import as_failure
from router.api.json_body import JsonBody
from router.api.qos import qos_of
from router.auth.keys import Caller
from router.budget import Claim
from router.cluster.loader import ProgressStream
from router.errors import RequestError
from router.generation.choices import Choices
from router.request import ChatMessage, ChatRequest
from router.service import Service
from router.telemetry.record import NATIVE_ROUTE, recording

T = TypeVar("T")

_MAX_OPEN = 4096  # a client that reads nothing must not pile up answers
_CHUNK_CHARACTERS = 256 << 10
_KINDS = "Inference, DescribeFleet, LoadModel, UnloadModel or Cancel"


@dataclass
class _Open:
    id: int
    size_bytes: int
    claim: Claim
    work: asyncio.Task[object] = field(init=False)
    """Its result is the last event."""
    told: asyncio.Task[None] = field(init=False)
    choices: Choices | None = None

    @property
    def usage(self) -> Usage:
        return self.choices.usage if self.choices else Usage()

    def cancel(self) -> None:
        if not self.work.cancelling():  # or its clean-up would be cut short
            self.work.cancel()


class NativeConnection:
    def __init__(self, socket: WebSocket, service: Service, admission: BodyLimits) -> None:
        self._socket = socket
        self._service = service
        self._admission = admission
        self._caller: Caller = socket.state.caller
        self._open: dict[int, _Open] = {}

    async def serve(self) -> None:
        await self._socket.accept()
        try:
            while (message := await self._socket.receive())["type"] == "websocket.receive":
                await self._begin(message.get("text"))
        finally:
            for request in self._open.values():
                request.cancel()

    async def _begin(self, text: str | None) -> None:
        """The refusal of a frame that has no usable id has the id null."""
        id_ = None
        try:
            fields = None if text is None else await self._offload(len(text), partial(_parsed, text))
            if not isinstance(fields, dict) or type(fields.get("id")) is not int or not 0 <= fields["id"] < 2**64:
                raise RequestError("a message is a text frame with a JSON object, whose id is a u64")
            if fields["id"] in self._open:
                raise RequestError(f"the id {fields['id']} is in use on this connection")
            id_ = fields["id"]
            if fields.keys() != {"id", "kind"}:
                raise RequestError("a message has the keys id and kind, and no others")
            is_cancel = isinstance(fields["kind"], dict) and "Cancel" in fields["kind"]
            if len(self._open) >= _MAX_OPEN * (2 if is_cancel else 1):
                raise RequestError(f"this connection has {_MAX_OPEN} open requests", status=503)
            if not is_cancel:
                self._service.drain.check()
        except RequestError as error:
            return await self._send(id_, _last(Usage(), error=as_failure(error)))
        request = self._open[id_] = _Open(id_, len(text or ""), Claim(self._caller.tenant(None)))
        request.work = asyncio.create_task(self._last_event(request, fields["kind"]))
        request.told = asyncio.create_task(self._tell_end(request))

    async def _tell_end(self, request: _Open) -> None:
        with self._service.drain.holding():
            try:
                event = await request.work
            except asyncio.CancelledError:
                event = _last(request.usage, error=Failure(kind="Cancelled", message="the request was cancelled"))
            await self._send(request.id, event)
        del self._open[request.id]

    async def _last_event(self, request: _Open, kind: Any) -> object:
        """An exception that waited to be told would keep the whole frame in memory."""
        socket, is_inference = self._socket, isinstance(kind, dict) and "Inference" in kind
        id_ = f"{socket.state.id}:{request.id}"
        with recording(self._service.traces, NATIVE_ROUTE, id_, socket.headers) if is_inference else nullcontext():
            try:
                async with request.claim.held():
                    self._admission.buffer(request.claim, "body", request.size_bytes)
                    return await self._work(request, kind)
            except Exception as error:
                return _last(request.usage, error=as_failure(error))

    async def _work(self, request: _Open, kind: Any) -> object:
        loader = self._service.loader
        match [*kind.items()] if isinstance(kind, dict) else [(kind, None)]:
            case [("Inference", fields)]:
                translate = partial(_translated, fields, self._caller, request.claim)
                return await self._infer(request, *await self._offload(request.size_bytes, translate))
            case [("DescribeFleet", None)]:
                return {"FleetDescription": await self._service.describe_fleet()}
            case [("LoadModel" | "UnloadModel" as verb, fields)]:
                self._caller.check_admin()
                model, change = ModelRef.model_validate(fields), loader.load if verb == "LoadModel" else loader.unload
                await self._follow(request, change(model.name, model.revision))
            case [("Cancel", int(id_))] if not isinstance(id_, bool):
                if target := self._open.get(id_):  # else it has just ended
                    target.cancel()
                    await asyncio.wait([target.told])
            case _:
                raise RequestError(f"kind: it must be one of {_KINDS}")
        return _last(Usage(), finish_reason="stop")

    async def _infer(self, request: _Open, chat: ChatRequest, is_streamed: bool) -> object:
        text = ""
        async with self._service.chat(chat) as request.choices, aclosing(request.choices.steps()) as steps:
            async for step in steps:
                if not is_streamed:
                    text += step.text
                elif step.text:
                    await self._send(request.id, {"Tokens": {"text": step.text, "finished": False}})
        return _last(request.usage, text=text, finish_reason=step.finish_reason)

    async def _follow(self, request: _Open, updates: ProgressStream) -> None:
        async with aclosing(updates):
            async for progress in updates:
                await self._send(request.id, {"Progress": progress.model_dump()} if progress else "Accepted")

    async def _offload(self, frame_bytes: int, work: Callable[[], T]) -> T:
        return await self._service.resources.offload(self._caller.tenant(None), frame_bytes // 8, work)

    async def _send(self, id_: int | None, event: object) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):  # it has closed, which `serve` will see
            await self._socket.send_text(msgspec.json.encode({"id": id_, "event": event}).decode())


def _parsed(text: str) -> Any:
    body = JsonBody()
    for start in range(0, len(text), _CHUNK_CHARACTERS):
        body.feed(text[start : start + _CHUNK_CHARACTERS].encode())
    return body.parse()


def _last(usage: Usage, error: Failure | None = None, **fields: Any) -> object:
    return {
        "Tokens": Tokens(finished=True, usage=usage, error=error, **{"finish_reason": "error", **fields}).model_dump()
    }


def _translated(fields: object, caller: Caller, claim: Claim) -> tuple[ChatRequest, bool]:
    """The request, and whether it is streamed."""
    inference = Inference.model_validate(fields, strict=True)
    deadline, prompt, sampling = inference.deadline, inference.prompt, inference.sampling
    deadline_s = deadline.secs + deadline.nanos / 1e9 if deadline else None
    chat = ChatRequest(
        qos=qos_of(caller, claim, inference.priority, deadline_s, inference.cache_salt),
        model=inference.model.name,
        revision=inference.model.revision,
        messages=[ChatMessage(message.role.lower(), [message.content]) for message in prompt.Chat or ()],
        texts=[] if prompt.Text is None else [prompt.Text],
        max_tokens=sampling.max_tokens,
        default_max_tokens=DEFAULT_MAX_TOKENS,
        sampling=sampling.model_dump(include={"temperature", "top_p", "seed"}, exclude_none=True),
        stop=sampling.stop,
    )
    return chat, inference.stream
