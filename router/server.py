"""Starts the router."""

import asyncio
import gc
import logging

import torch
import uvicorn

from common.node.address import Address
from common.transfer import segments
from router.api.app import create_app
from router.clients.keys import Keyring
from router.fleet import Fleet
from router.service import Service
from router.settings import RouterSettings

log = logging.getLogger(__name__)

_GRACE_S = 1
_MAX_FRAME_BYTES = 16 << 20  # the native API carries only text
_KEEP_ALIVE_S = 75  # longer than clients and proxies keep an idle connection, so that they close it first


async def serve(settings: RouterSettings) -> None:
    address = Address(settings.host, settings.port)
    listener = address.listen()
    torch.set_num_threads(1)  # media workers are the router's parallelism
    segments.sweep()
    keyring = Keyring(settings)
    fleet = Fleet([Address.parse(node) for node in settings.node], settings.node_wait_s)
    service = Service(fleet, settings)
    await service.loader.start()
    config = uvicorn.Config(
        create_app(service, keyring, settings),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="websockets-sansio",
        ws_max_size=min(_MAX_FRAME_BYTES, settings.max_body_size),
        ws_per_message_deflate=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_GRACE_S,
    )
    gc.freeze()  # or a full collection walks all of torch and transformers in the middle of a stream
    log.info("listening on http://%s", address)
    async with asyncio.TaskGroup() as tasks:
        chores = [tasks.create_task(chore) for chore in (fleet.discover(), service.catalog.keep_in_step())]
        await uvicorn.Server(config).serve([listener])
        for chore in chores:
            chore.cancel()
