"""Runs the chosen workloads against one server."""

from pathlib import Path

import httpx
from huggingface_hub import hf_hub_download
from rich.progress import Progress
from tokenizers import Tokenizer

from triptych.bench.client import Client
from triptych.bench.goodput import figures, sweep
from triptych.bench.inputs import BenchError, Inputs
from triptych.bench.plan import DEFAULT_SWEEP, Sweep
from triptych.bench.replay import replay
from triptych.bench.report import Result
from triptych.bench.workloads import WORKLOADS, warm_up

_READ_TIMEOUT_S = 1800


async def measure(
    url: str,
    *,
    label: str,
    workloads: list[str],
    seed: int,
    model: str | None,
    tokenizer: str | None,
    api_key: str | None,
    progress: Progress,
    plan: Sweep = DEFAULT_SWEEP,
) -> Result:
    inputs = Inputs(seed)
    task = progress.add_task(f"{label}: warm-up", total=len(workloads))
    http = httpx.AsyncClient(
        base_url=url.rstrip("/").removesuffix("/v1"),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=httpx.Timeout(_READ_TIMEOUT_S, connect=10),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),  # the server may just have closed one
    )

    try:
        async with http:
            model = model or (await http.get("/v1/models")).raise_for_status().json()["data"][0]["id"]
            client = Client(http, model, added_tokens(tokenizer or model))
            plans_media = any(each.has_media for each in plan.trace) if plan.trace else plan.photo_share > 0
            has_images = (WORKLOADS[name].has_images if name in WORKLOADS else plans_media for name in workloads)
            await warm_up(client, inputs, any(has_images))
            result = Result(label, model, seed, {})
            for name in workloads:
                progress.update(task, description=f"{label}: {name}")
                if name == "sweep":
                    result.sweep, result.sweep_plan = await sweep(client, inputs, plan), str(plan)
                    result.figures |= figures(result.sweep)
                elif name == "replay":
                    result.figures |= await replay(client, inputs, list(plan.trace), plan.targets)
                else:
                    result.figures |= await WORKLOADS[name].run(client, inputs)
                progress.advance(task)
            return result
    except httpx.HTTPError as error:
        raise BenchError(f"{url}: {error!r}") from error


def added_tokens(source: str) -> list[int]:
    try:
        path = f"{source}/tokenizer.json" if Path(source).is_dir() else hf_hub_download(source, "tokenizer.json")
        return sorted(Tokenizer.from_file(path).get_added_tokens_decoder())
    except Exception as error:  # tokenizers raises plain Exception
        raise BenchError(f"cannot load the tokenizer of {source}; name one with --tokenizer: {error}") from error
