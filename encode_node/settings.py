"""Settings of `triptych encode`."""

from pydantic import Field

from common.config.settings import EmbeddingSettings, Port


class EncodeSettings(EmbeddingSettings):
    port: Port = 9101
    encode_batch: int | None = Field(
        None, ge=1, description="Most pieces in one step. Default: 1 for every 4 CPU threads, 16 on a GPU."
    )
