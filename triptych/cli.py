"""The `triptych` command. Each role is imported only when it runs, because torch takes seconds to load."""

import os
import sys

import typer

from common.config.checkpoint import fetch_checkpoint
from common.config.registry import serves_own_model
from common.config.resources import shorten_openmp_spins
from common.config.settings import EngineName, KernelChoice, NodeSettings
from common.errors import StartupError
from common.node.base import BaseNode
from common.rpc.protocol import Role
from common.scheduling.duty import Duty
from common.supervisor import fork_server
from common.supervisor.lifecycle import (
    HANDOVER_VARIABLE,
    LAUNCHER_VARIABLE,
    run_to_exit,
    set_up_process,
    triptych_command,
)
from decode_node.settings import DecodeSettings
from encode_node.settings import EncodeSettings
from prefill_node.settings import PrefillSettings
from router.settings import RouterSettings
from triptych.bench.command import bench
from triptych.check.command import check
from triptych.options import with_settings
from triptych.settings import UpSettings, WorkerSettings
from triptych.terminal import models
from triptych.terminal.chat import chat
from triptych.terminal.status import status

_PASSES_ON = {"allow_extra_args": True, "ignore_unknown_options": True}  # to vLLM

app = typer.Typer(
    help="Serve a multimodal language model with encode, prefill and decode in separate processes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command(context_settings=_PASSES_ON)
@with_settings(UpSettings)
def up(settings: UpSettings) -> None:
    """Run a whole cluster on this machine."""
    from triptych.launcher import launch

    if settings.lora_modules and "--enable-lora" not in settings.engine_args.replace("_", "-"):
        raise StartupError("--lora-modules needs --engine vllm --enable-lora")
    launch(settings)


@app.command()
@with_settings(RouterSettings)
def router(settings: RouterSettings) -> None:
    """Run a router: the HTTP API in front of the nodes."""
    set_up_process("router", settings)
    from router.server import serve

    run_to_exit(lambda: serve(settings))


@app.command()
@with_settings(EncodeSettings)
def encode(settings: EncodeSettings) -> None:
    """Run an encode node: media in, embeddings out."""
    _run_node(Role.ENCODE, settings)


@app.command(context_settings=_PASSES_ON)
@with_settings(PrefillSettings)
def prefill(settings: PrefillSettings) -> None:
    """Run a prefill node: prompts in, KV and the first token out."""
    _run_node(Role.PREFILL, settings)


@app.command(context_settings=_PASSES_ON)
@with_settings(DecodeSettings)
def decode(settings: DecodeSettings) -> None:
    """Run a decode node: KV in, tokens out."""
    _run_node(Role.DECODE, settings)


@app.command(context_settings=_PASSES_ON)
@with_settings(WorkerSettings)
def worker(settings: WorkerSettings) -> None:
    """Run a worker, which prefills and decodes on one copy of the weights: prompts in, tokens out."""
    _run_node(Role.WORKER, settings, settings.first_duty)


def run_command(command: list[str]) -> None:
    """Run a `triptych_command` in this process."""
    app(command[len(triptych_command()) :], prog_name="triptych")


def _run_node(role: Role, settings: NodeSettings, duty: Duty | None = None) -> None:
    is_forked = LAUNCHER_VARIABLE in os.environ and "triptych.nodes" in sys.modules
    if is_forked and settings.registry and settings.engine is EngineName.TORCH:  # for the processes of further models
        fork_server.split_off(run_command)
    set_up_process(role, settings)
    if settings.kernels is KernelChoice.TORCH or (settings.engine is EngineName.VLLM and role is not Role.ENCODE):
        shorten_openmp_spins()
    if _starts_empty(role, settings):
        run_to_exit(lambda: BaseNode(role, settings, duty).run())
    from triptych.nodes import SERVERS

    run_to_exit(lambda: SERVERS[role](settings).run())


def _starts_empty(role: Role, settings: NodeSettings) -> bool:
    if HANDOVER_VARIABLE in os.environ or not serves_own_model(settings):
        return True
    may_be_needed = role is Role.ENCODE and settings.registry is not None
    return may_be_needed and not fetch_checkpoint(settings, weights=False).has_tower


app.command()(status)
app.command()(chat)
app.command()(check)
app.command()(bench)
app.add_typer(models.app, name="models")
