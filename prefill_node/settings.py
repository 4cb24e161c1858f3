"""Settings of `triptych prefill`."""

from pydantic import Field

from common.config.settings import EmbeddingSettings, KvSettings, Port


class PrefillSettings(KvSettings, EmbeddingSettings):
    port: Port = 9102
    chunk_tokens: int | None = Field(
        None, ge=1, description="Most prompt tokens in one step. Default: 256 on a CPU, 8192 on a GPU."
    )
