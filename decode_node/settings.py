"""Settings of `triptych decode`."""

from pydantic import Field

from common.config.settings import KvSettings, Port


class DecodeSettings(KvSettings):
    port: Port = 9103
    max_batch: int = Field(256, ge=1, description="Most sequences that a decode node holds at once.")
