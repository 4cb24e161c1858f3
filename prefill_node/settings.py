"""Settings of `triptych prefill`."""

from pydantic import Field

from common.config.settings import EmbeddingSettings, KvSettings, Port


class PrefillSettings(KvSettings, EmbeddingSettings):
    port: Port = 9102
    chunk_tokens: int | None = Field(
        None, ge=1, description="Most tokens in one prefill step. Default: 256 on a CPU, 8192 on a GPU."
    )

    def chunk_tokens_on(self, device_type: str) -> int:
        return self.chunk_tokens or (256 if device_type == "cpu" else 8192)
