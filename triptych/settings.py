"""Settings of `triptych up`: its own, and all that it passes on."""

from pydantic import Field

from common.config.settings import Port
from decode_node.settings import DecodeSettings
from encode_node.settings import EncodeSettings
from prefill_node.settings import PrefillSettings
from router.settings import ServingSettings


class UpSettings(ServingSettings, DecodeSettings, PrefillSettings, EncodeSettings):
    port: Port = 8000
    encode: int = Field(
        1, ge=0, le=64, description="Encode nodes. A text-only model gets none, unless there is a registry."
    )
    prefill: int = Field(1, ge=1, le=64, description="Prefill nodes.")
    decode: int = Field(1, ge=1, le=64, description="Decode nodes.")
