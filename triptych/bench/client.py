"""Sends one streamed chat completion and records when its text arrived."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise
from time import perf_counter
from typing import Any

import httpx

from triptych.bench.inputs import BenchError


class RefusedError(Exception):
    """The server does not expect to meet the deadline."""


class OverloadedError(BenchError):
    """The server has no room for the request."""


@dataclass
class Timing:
    sent_s: float
    arrivals_s: list[float]
    ended_s: float
    prompt_tokens: int
    output_tokens: int
    text: str

    @property
    def ttft_s(self) -> float:
        return self.arrivals_s[0] - self.sent_s

    @property
    def total_s(self) -> float:
        return self.ended_s - self.sent_s

    @property
    def worst_gap_s(self) -> float:
        return max((later - earlier for earlier, later in pairwise(self.arrivals_s)), default=0.0)


@dataclass
class Client:
    http: httpx.AsyncClient
    model: str
    silent_tokens: list[int]
    """Tokens that print nothing. They are forbidden, because they would look like a stall."""

    async def nodes(self) -> list[dict[str, Any]]:
        """From a Triptych router. Nothing from any other server."""
        response = await self.http.get("/v1/fleet")
        return list(response.json()["nodes"]) if response.is_success else []

    async def longest_steps_s(self) -> dict[str, float]:
        """By role. A worker's counts as a prefill node's."""
        nodes = await self.nodes()
        steps_s = ((node["role"].replace("worker", "prefill"), node.get("longest_step_s")) for node in nodes)
        return dict(sorted((role, step_s) for role, step_s in steps_s if step_s))

    async def stream(
        self,
        parts: list[str],
        max_tokens: int,
        priority: str | None = None,
        deadline_s: float | None = None,
        earlier: Sequence[list[str]] = (),
    ) -> Timing:
        """Send a user message after `earlier` ones and their answers. A part that is a data URL is media."""
        headers = {"X-Triptych-Priority": priority} if priority else {}  # other servers ignore these
        headers |= {"X-Triptych-Deadline-S": str(deadline_s)} if deadline_s else {}
        body = {
            "model": self.model,
            "messages": [
                {"role": role, "content": [content_part(part) for part in message]}
                for role, message in zip(cycle(("user", "assistant")), [*earlier, parts])
            ],
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logit_bias": dict.fromkeys(self.silent_tokens, -100),
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        arrivals_s, usage, text = [], None, ""
        sent_s = perf_counter()
        async with self.http.stream("POST", "/v1/chat/completions", json=body, headers=headers) as response:
            if response.status_code == 429 and deadline_s:
                raise RefusedError
            if response.status_code != 200:
                kind = OverloadedError if response.status_code in (429, 503) else BenchError
                raise kind(f"status {response.status_code}: {(await response.aread())[:300]!r}")
            async for line in response.aiter_lines():
                if not line.startswith("data:") or line.endswith("[DONE]"):
                    continue
                chunk = json.loads(line.removeprefix("data:"))
                if "error" in chunk:
                    raise BenchError(f"the stream failed: {chunk['error']}")
                if chunk["choices"] and (new := chunk["choices"][0]["delta"].get("content")):
                    text += new
                    arrivals_s.append(perf_counter())
                usage = chunk.get("usage") or usage
        if not arrivals_s or usage is None or usage["completion_tokens"] != max_tokens:
            raise BenchError(f"asked for {max_tokens} tokens, but got {len(arrivals_s)} chunks and usage {usage}")
        return Timing(sent_s, arrivals_s, perf_counter(), usage["prompt_tokens"], max_tokens, text)


def content_part(part: str) -> dict[str, Any]:
    if part.startswith("data:video/"):
        return {"type": "video_url", "video_url": {"url": part}}
    if part.startswith("data:"):
        return {"type": "image_url", "image_url": {"url": part}}
    return {"type": "text", "text": part}
