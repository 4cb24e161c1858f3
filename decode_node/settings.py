"""Settings of `triptych decode`."""

from pydantic import Field

from common.config.settings import KvSettings, Port

LOCAL_CHUNK_TOKENS = 256
"""The most prompt tokens in a step of a decode node."""


class DecodeSettings(KvSettings):
    port: Port = 9103
    max_batch: int = Field(256, ge=1, description="Most sequences that a decode node or worker holds at once.")
