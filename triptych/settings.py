"""Settings of the commands that join several roles: `triptych worker`, and `triptych up`, which passes all on."""

from enum import StrEnum

from pydantic import Field

from common.config.settings import Port
from common.rpc.protocol import Role
from common.scheduling.duty import Duty
from decode_node.settings import DecodeSettings
from encode_node.settings import EncodeSettings
from prefill_node.settings import PrefillSettings
from router.settings import ServingSettings


class DutyChoice(StrEnum):
    AUTO = "auto"
    BOTH = "both"
    PREFILL = "prefill"
    DECODE = "decode"


class WorkerSettings(DecodeSettings, PrefillSettings):
    port: Port = 9104
    duty: DutyChoice = Field(DutyChoice.AUTO, description="What routers send a worker while others can do the rest.")

    @property
    def first_duty(self) -> Duty:
        return Duty.BOTH if self.duty is DutyChoice.AUTO else Duty(self.duty)


class UpSettings(ServingSettings, WorkerSettings, EncodeSettings):
    port: Port = 8000
    encode: int = Field(
        1, ge=0, le=64, description="Encode nodes. A text-only model gets none, unless there is a registry."
    )
    prefill: int = Field(1, ge=0, le=64, description="Prefill nodes. With --workers, the default is 0.")
    decode: int = Field(1, ge=0, le=64, description="Decode nodes. With --workers, the default is 0.")
    workers: int = Field(
        0,
        ge=0,
        le=64,
        description="Nodes that both prefill and decode, in place of those two. On one GPU, 1 unless those are set.",
    )

    @property
    def names_layout(self) -> bool:
        return bool(self.model_fields_set & {"prefill", "decode", "workers"})

    @property
    def language_nodes(self) -> dict[Role, int]:
        def count(name: str) -> int:
            return 0 if self.workers and name not in self.model_fields_set else getattr(self, name)

        return {Role.PREFILL: count("prefill"), Role.DECODE: count("decode"), Role.WORKER: self.workers}
