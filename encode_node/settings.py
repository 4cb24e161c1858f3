"""Settings of `triptych encode`."""

from pydantic import ByteSize, Field

from common.node.settings import NodeSettings, Port


class EncodeSettings(NodeSettings):
    port: Port = 9101
    embedding_cache_size: ByteSize = Field(
        ByteSize(1 << 30), gt=0, description="Size of an encode node's embedding pool. Default: 1GiB."
    )
    encode_batch: int | None = Field(
        None, ge=1, description="Most pieces in one step. Default: 1 for every 4 CPU threads, 16 on a GPU."
    )
