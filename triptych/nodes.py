"""Puts each kind of node together. A language node is an engine and the handlers of its duties."""

from collections.abc import Callable
from typing import Any

from common.config.settings import EngineName
from common.engine.interface import Engine, EngineConfig
from common.engine.torch.engine import TorchEngine
from common.engine.vllm.engine import VllmEngine
from common.node.language import LanguageServer
from common.node.server import NodeServer
from common.rpc.protocol import Role
from common.scheduling.duty import Duty
from decode_node.handler import DecodeHandler
from decode_node.settings import LOCAL_CHUNK_TOKENS, DecodeSettings
from encode_node.server import EncodeServer
from prefill_node.handler import PrefillHandler
from prefill_node.settings import PrefillSettings
from triptych.settings import WorkerSettings

_ENGINES: dict[EngineName, type[Engine]] = {EngineName.TORCH: TorchEngine, EngineName.VLLM: VllmEngine}


def _prefill(settings: PrefillSettings) -> NodeServer:
    config = EngineConfig(settings, Duty.PREFILL, settings.chunk_tokens, settings.embedding_cache_size)
    return LanguageServer(Role.PREFILL, _ENGINES[settings.engine], config, [PrefillHandler])


def _decode(settings: DecodeSettings) -> NodeServer:
    config = EngineConfig(settings, Duty.DECODE, LOCAL_CHUNK_TOKENS, max_batch=settings.max_batch)
    return LanguageServer(Role.DECODE, _ENGINES[settings.engine], config, [DecodeHandler])


def _worker(settings: WorkerSettings) -> NodeServer:
    """It can always do both. Its `--duty` only tells routers what to send it."""
    config = EngineConfig(settings, Duty.BOTH, settings.chunk_tokens, settings.embedding_cache_size, settings.max_batch)
    handlers = [PrefillHandler, DecodeHandler]
    return LanguageServer(Role.WORKER, _ENGINES[settings.engine], config, handlers, settings.assignment)


SERVERS: dict[Role, Callable[[Any], NodeServer]] = {
    Role.ENCODE: EncodeServer,
    Role.PREFILL: _prefill,
    Role.DECODE: _decode,
    Role.WORKER: _worker,
}
"""Each takes its own command's settings."""
