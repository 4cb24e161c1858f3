"""The processes that a node runs for the fleet's other models.

A process for each model means that a load which crashes harms no other, and that an unload frees every byte.
"""

import logging
import signal
from collections.abc import Collection

import msgspec

from common.config.settings import NodeSettings
from common.identity import ModelId
from common.rpc.address import reserve_port
from common.rpc.desired_models import ModelEntry, ModelState
from common.rpc.protocol import ModelProcessStatus, Role
from common.supervisor.child import ChildProcess
from common.supervisor.lifecycle import CHILD_MODEL_VARIABLE, LAUNCHER_VARIABLE, triptych_command, with_settings

log = logging.getLogger(__name__)


class ModelProcess(ChildProcess, kw_only=True):
    entry: ModelEntry
    port: int = 0


class ModelProcesses:
    def __init__(
        self, role: Role, settings: NodeSettings, environment: dict[str, str], running: list[ModelProcess]
    ) -> None:
        self.by_model = {child.entry.model: child for child in running}
        self._role = role
        self._settings = settings
        self._environment = environment

    def statuses(self) -> list[ModelProcessStatus]:
        return [
            ModelProcessStatus(model, each.entry.version, each.port, each.error)
            for model, each in self.by_model.items()
        ]

    def reconcile(self, wanted: dict[ModelId, ModelEntry], draining: Collection[ModelId]) -> None:
        for model, entry in wanted.items():
            child = self.by_model.setdefault(model, ModelProcess(entry=entry))
            if child.pid is None and child.entry.version != entry.version:  # another load, which starts afresh
                child = self.by_model[model] = ModelProcess(entry=entry)
            child.entry = entry
        for model, child in list(self.by_model.items()):
            child.kill_if_frozen(self._settings.silence_limit_s)
            if child.reap() and model in wanted:
                log.warning("%s: %s", model, child.error)
            if model in wanted:
                has_failed_to_load = child.error and child.entry.state is ModelState.LOADING
                if child.is_due and not has_failed_to_load:
                    self._start(child)
            elif child.pid is None:
                log.info("unloaded %s", model)
                del self.by_model[model]
            elif model not in draining:
                child.send_signal(signal.SIGKILL)

    def send_signal(self, number: int) -> None:
        for child in self.by_model.values():
            child.send_signal(number)

    def _start(self, child: ModelProcess) -> None:
        entry, name = child.entry, self._environment.get(LAUNCHER_VARIABLE, self._role)
        child.port = reserve_port(self._settings.host)
        own = {"model": entry.source, "revision": entry.model.revision, "port": child.port}
        values = (
            dict(self._settings)
            | own
            | dict.fromkeys(("kv_port", "metrics_port", "registry", "served_model_name"))
            | entry.settings
        )
        environment = with_settings(self._environment, values) | {
            LAUNCHER_VARIABLE: f"{name} {entry.model}",
            CHILD_MODEL_VARIABLE: msgspec.json.encode(entry.model).decode(),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        child.start(triptych_command(self._role), environment)
