"""Settings of the commands that join several roles: `worker`, `device`, and `up`, which passes all on."""

from pydantic import Field

from common.config.settings import Port
from common.rpc.protocol import Assignment, Role
from common.scheduling.duty import DutyChoice
from decode_node.settings import DecodeSettings
from encode_node.settings import EncodeSettings
from prefill_node.settings import PrefillSettings
from router.settings import ServingSettings


class WorkerSettings(DecodeSettings, PrefillSettings):
    port: Port = 9104
    duty: DutyChoice = Field(DutyChoice.AUTO, description="What routers send a worker. auto: the fleet chooses.")

    @property
    def assignment(self) -> Assignment:
        return Assignment.of(self.duty)


class DeviceSettings(WorkerSettings, EncodeSettings):
    port: Port = Field(9104, description="The worker's port.")
    encode_port: Port = Field(9101, description="The encoder's port.")
    metrics_port: int | None = Field(
        None,
        ge=1,
        le=65_534,
        description="Port for the worker's /metrics, /health and /ready. The encoder has the next.",
    )


class UpSettings(ServingSettings, WorkerSettings, EncodeSettings):
    port: Port = 8000
    encode: int = Field(
        1,
        ge=0,
        le=64,
        description="Encode nodes. On GPUs, one for each worker. Without a tower or a registry, there are none.",
    )
    prefill: int = Field(1, ge=0, le=64, description="Prefill nodes. With --workers, the default is 0.")
    decode: int = Field(1, ge=0, le=64, description="Decode nodes. With --workers, the default is 0.")
    workers: int = Field(
        0,
        ge=0,
        le=64,
        description="Nodes that both prefill and decode, in place of those two. On GPUs, one for each by default.",
    )

    @property
    def names_layout(self) -> bool:
        return bool(self.model_fields_set & {"prefill", "decode", "workers"})

    @property
    def language_nodes(self) -> dict[Role, int]:
        def count(name: str) -> int:
            return 0 if self.workers and name not in self.model_fields_set else getattr(self, name)

        return {Role.PREFILL: count("prefill"), Role.DECODE: count("decode"), Role.WORKER: self.workers}
