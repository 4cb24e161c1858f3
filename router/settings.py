"""Settings of `triptych router`."""

import json
import os
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from pydantic import ByteSize, Field, field_validator
from pydantic_settings import NoDecode

from common.config.settings import Listing, Networks, Settings, listed
from common.rpc.address import Address
from common.scheduling.traffic import Targets

_HOST = re.compile(r"[\w*-]+(\.[\w*-]+)*\.?|([0-9a-fA-F]*:){2,}[0-9a-fA-F]*")
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")


class ToolCallParser(StrEnum):
    AUTO = "auto"
    HERMES = "hermes"
    QWEN3_XML = "qwen3_xml"
    LLAMA3_JSON = "llama3_json"
    MISTRAL = "mistral"
    MISTRAL_JSON = "mistral_json"
    GEMMA4 = "gemma4"


class ReasoningParser(StrEnum):
    AUTO = "auto"
    NONE = "none"
    QWEN3 = "qwen3"
    MISTRAL = "mistral"
    GEMMA4 = "gemma4"


class ServingSettings(Settings):
    """What `triptych up` passes on to its router."""

    api_key: str | None = Field(None, description="Require this bearer token on all routes but the probes.")
    admin_key: str | None = Field(None, description="A bearer token that may also load and unload models.")
    keys_file: Path | None = Field(None, description="TOML file with further keys and their limits. Default: --config.")
    requests_per_minute: int | None = Field(None, ge=1, description="Limit of each key. More get a 429.")
    tokens_per_minute: int | None = Field(None, ge=1, description="Limit of each key, on input and output together.")
    allowed_origins: Annotated[list[str], NoDecode] = Field(
        [], description="A web page's origin that may call the API (CORS), or * for all. Repeat it for each."
    )
    ssl_certfile: Path | None = Field(None, description="Serve HTTPS with this PEM certificate.")
    ssl_keyfile: Path | None = Field(None, description="Its key, unless that is in the same file.")
    allowed_local_media_path: Annotated[list[Path], NoDecode] = Field(
        [], description="A folder whose files may be named by file:// URLs. Repeat it for each."
    )
    chat_template: str | None = Field(
        None, description="A Jinja file, or its text, in place of the template of --model."
    )
    max_requests: int = Field(1024, ge=1, description="Requests in progress. More get a 503.")
    max_body_size: ByteSize = Field(ByteSize(1 << 30), gt=0, description="Size of a JSON body. Default: 1GiB.")
    body_buffer_size: ByteSize = Field(
        ByteSize(2 << 30), gt=0, description="Size of all large JSON bodies and replies in progress. Default: 2GiB."
    )
    upload_timeout_s: float = Field(
        30, gt=0, description="Time that a request's headers may take, and that its body may stall or lag."
    )
    max_media_size: ByteSize = Field(
        ByteSize(4 << 30), gt=0, description="Size of a request's media files together. Default: 4GiB."
    )
    media_disk_size: ByteSize = Field(
        ByteSize(16 << 30), gt=0, description="Size of the temporary files of all requests. Default: 16GiB."
    )
    max_items: int = Field(256, ge=1, description="Images, pages, videos and sounds in one request.")
    max_pixels: int = Field(210_000_000, ge=1, description="Pixels in one image, page or frame.")
    max_video_frames: int = Field(1024, ge=1, description="Frames sampled from one video.")
    max_duration_s: float = Field(3 * 3600, gt=0, description="Length of one video or sound.")
    media_hosts: Listing = Field("", description="The only hosts that media URLs may name. * stands for any text.")
    media_networks: Networks = Field("", description="Private or local networks that media URLs may lead to.")
    media_timeout_s: float = Field(20, gt=0, description="Time that a download may stall.")
    decoder_timeout_s: float = Field(
        60, gt=0, le=86_400, description="Time that a media worker may make no progress on a file."
    )
    media_cache_size: ByteSize = Field(
        ByteSize(256 << 20), ge=0, description="Size of the router's cache of processed media. Default: 256MiB."
    )
    media_buffer_size: ByteSize = Field(
        ByteSize(4 << 30), gt=0, description="Size of the processed media of all requests in progress. Default: 4GiB."
    )
    local_prefill_tokens: int = Field(
        256, ge=0, description="Most new tokens of text that a decode node may prefill itself. 0 for none."
    )
    target_ttft_s: float = Field(
        Targets.ttft_s, gt=0, le=86_400, description="Time to the first token that the workers' duties aim for."
    )
    target_media_ttft_s: float = Field(
        Targets.media_ttft_s, gt=0, le=86_400, description="The same for a request with media."
    )
    target_gap_s: float = Field(Targets.gap_s, gt=0, le=86_400, description="The same for every gap between tokens.")
    tool_call_parser: ToolCallParser = Field(
        ToolCallParser.AUTO, description="How the model writes tool calls. By default, its chat template tells."
    )
    reasoning_parser: ReasoningParser = Field(
        ReasoningParser.AUTO, description="How the model marks its reasoning. By default, its chat template tells."
    )
    node_wait_s: float = Field(30, ge=0, description="Time that a request waits for a missing role.")
    stall_timeout_s: float = Field(
        600, gt=0, description="Time that a request may go without a token, or a client without reading."
    )
    load_timeout_s: float = Field(3600, gt=0, description="Time that loading a model may take, with its download.")
    lora_modules: Annotated[list[str], NoDecode] = Field(
        [], description="A LoRA adapter of the model, as NAME=SOURCE. Repeat it for each."
    )
    otlp_endpoint: str | None = Field(
        None, pattern=r"^https?://\S+$", description="URL of an OpenTelemetry collector's HTTP port, for traces."
    )

    @property
    def scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"

    @property
    def targets(self) -> Targets:
        return Targets(self.target_ttft_s, self.target_media_ttft_s, self.target_gap_s)

    @field_validator("lora_modules", mode="before")
    @classmethod
    def _split_adapters(cls, value: object) -> list[str]:
        texts = value if isinstance(value, list | tuple) else [value]
        adapters = [each for text in texts for each in listed(str(text))]
        if wrong := [each for each in adapters if not re.fullmatch(r"[^=@]+=.+", each)]:
            raise ValueError(f"{wrong[0]!r} is not NAME=SOURCE")
        return adapters

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _split_origins(cls, value: object) -> list[str]:
        """vLLM takes them as a JSON list."""
        texts = value if isinstance(value, list | tuple) else [value]
        given = [
            each
            for text in texts
            for each in (json.loads(str(text)) if str(text).startswith("[") else listed(str(text)))
        ]
        origins = [str(each).lower().removesuffix("/") for each in given]
        if wrong := [each for each in origins if not _ORIGIN.fullmatch(each)]:
            raise ValueError(f"{wrong[0]!r} is not an origin such as https://example.com or http://localhost:3000")
        return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", each) for each in origins]  # as browsers do

    @field_validator("allowed_local_media_path", mode="before")
    @classmethod
    def _resolve_folders(cls, value: object) -> list[Path]:
        paths = value if isinstance(value, list | tuple) else str(value).split(os.pathsep)
        folders = [Path(str(each)).expanduser().resolve() for each in paths if each]
        if wrong := [each for each in folders if not each.is_dir()]:
            raise ValueError(f"{wrong[0]} is not a folder")
        return folders

    @field_validator("media_hosts")
    @classmethod
    def _check_hosts(cls, value: str) -> str:
        for host in listed(value):
            if not _HOST.fullmatch(host):
                raise ValueError(f"{host!r} is not a host such as example.com or *.example.com, without a port")
        return ",".join(host.rstrip(".").encode("idna").decode().lower() for host in listed(value))


class RouterSettings(ServingSettings):
    node: Annotated[list[str], NoDecode] = Field(
        min_length=1, description="A node's HOST:PORT. Repeat it for each. A name stands for all its addresses."
    )

    @field_validator("node", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("node")
    @classmethod
    def _check(cls, value: list[str]) -> list[str]:
        return [str(Address.parse(text)) for text in value]
