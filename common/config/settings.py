"""Settings that several commands have. Each field is a flag, a TRIPTYCH_* variable and a TOML key."""

import re
from enum import StrEnum
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    StringConstraints,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from common.rpc.peer_policy import DEFAULT_SILENCE_LIMIT_S, PeerPolicy
from common.rpc.rooms import Transport
from common.telemetry.logs import LogFormat, LogLevel

INT8 = "int8"
INT8_NEEDS_CPU = (
    "--quantization int8 runs only on a CPU: add --device cpu, or give --engine vllm a quantized checkpoint"
)
USUAL_EMBEDDING_BYTES = 1 << 30
LEAST_BARE_BYTES = 4096
"""A smaller size without a unit was surely not meant as bytes."""
GPU_CHUNK_TOKENS = 8192
ENCODE_BATCH_ROWS = 16_384  # the largest picture that Qwen's processors make by default
MODEL_NAME = r"^[^@\x00-\x1f]+$"

Port = Annotated[int, Field(ge=1, le=65_535, description="Port to listen on.")]


def listed(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _networks(text: str) -> str:
    return ",".join(str(ip_network(each, strict=False)) for each in listed(text))


Listing = Annotated[str, BeforeValidator(lambda value: ",".join(map(str, value)) if isinstance(value, list) else value)]
"""Separated by commas, or a list in the TOML file."""
Networks = Annotated[Listing, AfterValidator(_networks)]


def _context_length(value: object) -> object:
    """As vLLM reads it: 1k is 1000, and 1K is 1024. 0 stands for no limit."""
    if str(value) in ("auto", "-1"):
        return 0
    scaled = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", str(value))
    return int(float(scaled[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[scaled[2]]) if scaled else value


ContextLength = Annotated[int, Field(ge=0), BeforeValidator(_context_length)]


def as_text(value: object) -> str:
    """A setting's value for a flag or a variable. A small size needs its unit."""
    return f"{int(value)}B" if isinstance(value, ByteSize) and value < LEAST_BARE_BYTES else str(value)


class Dtype(StrEnum):
    AUTO = "auto"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"

    @classmethod
    def _missing_(cls, value: object) -> "Dtype | None":
        return {"half": cls.FLOAT16, "float": cls.FLOAT32}.get(str(value))  # as on vLLM


class EngineName(StrEnum):
    TORCH = "torch"
    VLLM = "vllm"


class FamilyChoice(StrEnum):
    AUTO = "auto"
    GENERAL = "general"
    VLLM = "vllm"


class KernelChoice(StrEnum):
    AUTO = "auto"
    NATIVE = "native"
    TRITON = "triton"
    TORCH = "torch"


class LoadFormat(StrEnum):
    AUTO = "auto"
    DUMMY = "dummy"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TRIPTYCH_", env_ignore_empty=True)

    model: str = Field("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", description="Hub id or folder. Empty for none.")
    served_model_name: Annotated[str, Field(pattern=MODEL_NAME, max_length=200)] | None = Field(
        None, description="The name by which clients ask for that model. Default: --model."
    )
    revision: str | None = Field(None, description="Branch, tag or commit of a hub model.")
    family: FamilyChoice = Field(
        FamilyChoice.AUTO,
        description="general: run the model's transformers code, also where Triptych has its own. "
        "vllm: vLLM's processor and towers.",
    )
    trust_remote_code: bool = Field(False, description="Run the Python code that comes with a model.")
    registry: Path | None = Field(
        None, description="TOML file with the models that may be loaded. Default: --config, if it has any."
    )
    host: str = Field("127.0.0.1", description="Address to listen on.")
    port: Port = 8000
    transport: Transport = Field(Transport.AUTO, description="How tensors move. auto: shm, else nixl, else tcp.")
    cluster_secret: Annotated[str, StringConstraints(strip_whitespace=True, min_length=16)] | None = Field(
        None, description="Authenticates and encrypts all messages between routers and nodes."
    )
    silence_limit_s: float = Field(
        DEFAULT_SILENCE_LIMIT_S,
        ge=1,
        le=86_400,
        description="Time that a node may be silent before it counts as dead. A router gets 2.5 times as long.",
    )
    drain_timeout_s: float = Field(
        600, ge=0, description="Time that requests get to finish when their model or their router goes."
    )
    metrics_port: int | None = Field(
        None, ge=1, le=65_535, description="Port for /metrics, /health and /ready, which need no key there."
    )
    log_format: LogFormat = Field(LogFormat.TEXT, description="json: one object on each line.")
    log_level: LogLevel = Field(LogLevel.INFO, description="debug: also a line for each request.")

    @property
    def peer_policy(self) -> PeerPolicy:
        return PeerPolicy(self.cluster_secret, (), self.silence_limit_s)


class NodeSettings(Settings):
    dtype: Dtype = Field(
        Dtype.AUTO,
        description="Type of the weights and KV. auto: a checkpoint's float16 on a GPU, else bfloat16 if fast.",
    )
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu, cuda or cuda:N.")
    engine: EngineName = Field(EngineName.TORCH, description="Engine of prefill nodes, decode nodes and workers.")
    kernels: KernelChoice = Field(KernelChoice.AUTO, description="auto: native on a CPU, triton on a GPU.")
    quantization: str | None = Field(
        None, description="int8: 8-bit weights and products, on a CPU. With --engine vllm, one of vLLM's methods."
    )
    weight_cache_size: ByteSize = Field(
        ByteSize(32 << 30), description="Disk for packed weights, which a host's CPU nodes share. Default: 32GiB."
    )
    load_format: LoadFormat = Field(LoadFormat.AUTO, description="dummy: random weights, none downloaded.")
    threads: int | None = Field(None, ge=1, description="Compute threads of a node. Default: its cores.")
    nice: int = Field(0, ge=0, le=19, description="How readily computing yields the cores to other processes.")
    max_waiting: int = Field(4096, ge=1, description="Requests that may be queued on a node.")
    step_timeout_s: float = Field(
        300, gt=0, description="Time that one step may take. After that the node counts as hung, and exits."
    )
    handover_after_s: float = Field(10, ge=0, description="Time that a node finishes its work in, after SIGTERM.")
    allow_insecure: bool = Field(False, description="Listen beyond loopback without a --cluster-secret.")
    peer_networks: Networks = Field("", description="The only networks in which this node dials others.")

    @field_validator("quantization")
    @classmethod
    def _of_its_engine(cls, value: str | None, info: ValidationInfo) -> str | None:
        if value == "none":  # so that a registry's model can do without its nodes'
            return None
        if info.data.get("engine") is EngineName.VLLM:
            if value == INT8:
                raise ValueError(
                    "int8 is for --engine torch; vLLM takes a quantized checkpoint, or a method such as fp8"
                )
        elif value not in (None, INT8):
            raise ValueError(f"--engine torch has only int8, not {value!r}; methods such as fp8 need --engine vllm")
        return value

    @property
    def peer_policy(self) -> PeerPolicy:
        return PeerPolicy(self.cluster_secret, tuple(listed(self.peer_networks)), self.silence_limit_s)


class EmbeddingSettings(NodeSettings):
    embedding_cache_size: ByteSize | None = Field(
        None,
        gt=0,
        description="Size of the embedding pool of an encode node, prefill node or worker. "
        "Default: 1GiB, more if the context needs it, and less on a small GPU.",
    )


class KvSettings(NodeSettings):
    max_model_len: ContextLength | None = Field(
        None, description="Most tokens of a prompt and its answer, such as 8192 or 32K. Default: what fits."
    )
    kv_cache_size: ByteSize | None = Field(
        None, gt=0, description="Size of a node's KV pool, such as 2GiB. Default: a share of memory."
    )
    gpu_memory_share: float = Field(0.9, gt=0, le=1, description="Share of its GPU's memory that a node may fill.")
    tensor_parallel_size: int = Field(1, ge=1, description="Ranks of a prefill node, decode node or worker, on vLLM.")
    engine_args: str = Field("", description="Options for vLLM, in one string. Unknown flags are added to it.")
    kv_port: int | None = Field(None, ge=1, le=65_535, description="Port of vLLM's side channel. Default: a free one.")

    def context_within(self, tokens: int) -> int:
        return min(tokens, self.max_model_len or tokens)

    @field_validator("tensor_parallel_size", "engine_args", "kv_port")
    @classmethod
    def _only_on_vllm(cls, value: object, info: ValidationInfo) -> object:
        if value not in (1, "", None) and info.data.get("engine") is not EngineName.VLLM:
            raise ValueError("it needs --engine vllm")
        return value
