"""Settings of `triptych encode`."""

from pydantic import Field

from common.config.settings import ENCODE_BATCH_ROWS, EmbeddingSettings, Port

GPU_BATCH = 16


class EncodeSettings(EmbeddingSettings):
    port: Port = 9101
    encode_batch: int | None = Field(
        None, ge=1, description="Most pieces in one step. Default: 1 for every 4 CPU threads, 16 on a GPU."
    )
    encode_batch_rows: int = Field(
        ENCODE_BATCH_ROWS, ge=1, description="Most embedding rows in one step. A larger piece runs alone."
    )
