"""Starts the router."""

import asyncio
import gc
import logging

import torch
import uvicorn

from common.models.checkpoint import fetch_checkpoint
from common.node.address import Address
from common.transfer import segments
from router.api.app import create_app
from router.chat_model import ChatModel
from router.fleet import Fleet
from router.service import Service
from router.settings import RouterSettings
from router.speech_model import SpeechModel

log = logging.getLogger(__name__)

_GRACE_S = 1
_KEEP_ALIVE_S = 75  # longer than clients and proxies keep an idle connection, so that they close it first


async def serve(settings: RouterSettings) -> None:
    address = Address(settings.host, settings.port)
    listener = address.listen()
    torch.set_num_threads(1)  # media workers are the router's parallelism
    segments.sweep()
    checkpoint = fetch_checkpoint(settings, weights=False)
    model = SpeechModel(checkpoint, settings) if checkpoint.transcribes else ChatModel(checkpoint, settings)
    fleet = Fleet([Address.parse(node) for node in settings.node], settings.node_wait_s)
    config = uvicorn.Config(
        create_app(Service([model], fleet, settings), settings),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_GRACE_S,
    )
    gc.freeze()  # or a full collection walks all of torch and transformers in the middle of a stream
    log.info("listening on http://%s", address)
    async with asyncio.TaskGroup() as tasks:
        discovery = tasks.create_task(fleet.discover())
        await uvicorn.Server(config).serve([listener])
        discovery.cancel()
