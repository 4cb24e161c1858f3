"""`triptych device`: an encoder and a worker that share a device's memory, for routers that run elsewhere."""

import asyncio
import logging
import signal
import time
from functools import partial

from common.errors import StartupError
from common.rpc.address import Address, own_host
from common.rpc.inspection import inspect
from common.rpc.protocol import Role
from common.supervisor.lifecycle import set_up_logs
from triptych.children import plan_device
from triptych.members import POLL_S, STOP_GRACE_S, Member, check_alive, keep_alive, prepare, supervising
from triptych.settings import DeviceSettings, UpSettings

log = logging.getLogger(__name__)


def run_device(settings: DeviceSettings) -> None:
    set_up_logs("device", settings)
    ports = {Role.WORKER: settings.port, Role.ENCODE: settings.encode_port}
    if settings.port == settings.encode_port:
        raise StartupError("--port and --encode-port must differ")
    named = {name: getattr(settings, name) for name in settings.model_fields_set & UpSettings.model_fields.keys()}
    as_cluster = UpSettings.model_construct(**named, workers=1)
    with supervising(partial(_drain, timeout_s=settings.handover_after_s + STOP_GRACE_S)) as members:
        for port in ports.values():  # before the download
            Address(settings.host, port).listen().close()
        for child in plan_device(settings, *prepare(as_cluster, log.info, settings.tensor_parallel_size)):
            members.append(Member(child, as_cluster, log.warning))
            members[-1].start()
        addresses = [Address(own_host(settings.host), ports[Role(member.name)]) for member in members]
        while not all(
            each and each.state != "loading" for each in asyncio.run(inspect(addresses, settings.peer_policy))
        ):
            check_alive(members)
            time.sleep(POLL_S)
        log.info("ready for routers with %s", " ".join(f"--node {address}" for address in addresses))
        keep_alive(members)


def _drain(members: list[Member], timeout_s: float) -> None:
    deadline_s = time.monotonic() + timeout_s
    for member in members:
        member.process.send_signal(signal.SIGTERM)
    while [each for each in members if each.process.pid and not each.process.reap()] and time.monotonic() < deadline_s:
        time.sleep(POLL_S)
