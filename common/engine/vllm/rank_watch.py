"""Ends a node whose rank has died or frozen. Routers resume its requests elsewhere."""

import asyncio
import logging
import os
from contextlib import suppress

import psutil

from common.rpc.protocol import HEARTBEAT_S

log = logging.getLogger(__name__)


async def watch_ranks(max_checks: int) -> None:
    """With a frozen rank, the node would go on answering heartbeats and compute nothing."""
    ranks = [child for child in psutil.Process().children() if "VLLM::" in child.name()]
    stopped_checks = 0
    while stopped_checks < max_checks:
        await asyncio.sleep(HEARTBEAT_S)
        with suppress(psutil.Error):  # vLLM notices a dead one
            stopped_checks = stopped_checks + 1 if any(rank.status() == psutil.STATUS_STOPPED for rank in ranks) else 0
    log.error("a rank of vLLM is frozen")
    for rank in ranks:
        rank.kill()
    exit_with_rank()  # before a step that was waiting for it crashes


def exit_with_rank() -> None:
    log.error("a rank of vLLM has died")
    os._exit(1)
