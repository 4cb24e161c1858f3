"""The `triptych` command. Each role is imported only when it runs, because torch takes seconds to load."""

import os
import sys
from typing import Annotated

import typer

from common.config.checkpoint import fetch_checkpoint
from common.config.registry import serves_own_model
from common.config.resources import shorten_openmp_spins
from common.config.settings import EngineName, KernelChoice, NodeSettings
from common.errors import StartupError
from common.node.base import BaseNode
from common.release import release
from common.rpc.protocol import Assignment, Role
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
from triptych.batch.command import batch
from triptych.bench.command import bench
from triptych.check.command import check
from triptych.options import with_settings
from triptych.planner.command import plan
from triptych.settings import DeviceSettings, UpSettings, WorkerSettings
from triptych.terminal import models
from triptych.terminal.chat import chat
from triptych.terminal.duty import duty
from triptych.terminal.status import status

_PASSES_ON = {"allow_extra_args": True, "ignore_unknown_options": True}  # to vLLM
_BY_HAND = "The processes of a cluster on several hosts"

app = typer.Typer(
    help="Serve a multimodal language model with encode, prefill and decode in separate processes.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["--help", "-h"]},
    pretty_exceptions_enable=False,
)


def _show_release(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"triptych {release()}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_release, is_eager=True, help="Show the release.")
    ] = False,
) -> None:
    pass


@app.command(context_settings=_PASSES_ON)
@with_settings(UpSettings, takes_model=True)
def serve(settings: UpSettings) -> None:
    """Serve a model from this machine. It is `up`, with the model as an argument."""
    _launch(settings)


@app.command(context_settings=_PASSES_ON)
@with_settings(UpSettings)
def up(settings: UpSettings) -> None:
    """Run a whole cluster on this machine."""
    _launch(settings)


def _launch(settings: UpSettings) -> None:
    from triptych.launcher import launch

    if settings.lora_modules and "--enable-lora" not in settings.engine_args.replace("_", "-"):
        raise StartupError("--lora-modules needs --engine vllm --enable-lora")
    launch(settings)


@app.command(rich_help_panel=_BY_HAND)
@with_settings(RouterSettings)
def router(settings: RouterSettings) -> None:
    """Run a router: the HTTP API in front of the nodes."""
    set_up_process("router", settings)
    from router import server

    run_to_exit(lambda: server.serve(settings))


@app.command(rich_help_panel=_BY_HAND)
@with_settings(EncodeSettings)
def encode(settings: EncodeSettings) -> None:
    """Run an encode node: media in, embeddings out."""
    _run_node(Role.ENCODE, settings)


@app.command(context_settings=_PASSES_ON, rich_help_panel=_BY_HAND)
@with_settings(PrefillSettings)
def prefill(settings: PrefillSettings) -> None:
    """Run a prefill node: prompts in, KV and the first token out."""
    _run_node(Role.PREFILL, settings)


@app.command(context_settings=_PASSES_ON, rich_help_panel=_BY_HAND)
@with_settings(DecodeSettings)
def decode(settings: DecodeSettings) -> None:
    """Run a decode node: KV in, tokens out."""
    _run_node(Role.DECODE, settings)


@app.command(context_settings=_PASSES_ON, rich_help_panel=_BY_HAND)
@with_settings(WorkerSettings)
def worker(settings: WorkerSettings) -> None:
    """Run a worker, which prefills and decodes on one copy of the weights: prompts in, tokens out."""
    _run_node(Role.WORKER, settings, settings.assignment)


@app.command(context_settings=_PASSES_ON, rich_help_panel=_BY_HAND)
@with_settings(DeviceSettings)
def device(settings: DeviceSettings) -> None:
    """Run an encoder and a worker on one device, so that it can serve whichever stages the traffic needs."""
    from triptych.device import run_device

    run_device(settings)


def run_command(command: list[str]) -> None:
    """Run a `triptych_command` in this process."""
    app(command[len(triptych_command()) :], prog_name="triptych")


def _run_node(role: Role, settings: NodeSettings, assignment: Assignment | None = None) -> None:
    is_forked = LAUNCHER_VARIABLE in os.environ and "triptych.nodes" in sys.modules
    if is_forked and settings.registry and settings.engine is EngineName.TORCH:  # for the processes of further models
        fork_server.split_off(run_command)
    set_up_process(role, settings)
    if settings.kernels is KernelChoice.TORCH or (settings.engine is EngineName.VLLM and role is not Role.ENCODE):
        shorten_openmp_spins()
    if _starts_empty(role, settings):
        run_to_exit(lambda: BaseNode(role, settings, assignment).run())
    from triptych.nodes import SERVERS

    run_to_exit(lambda: SERVERS[role](settings).run())


def _starts_empty(role: Role, settings: NodeSettings) -> bool:
    if HANDOVER_VARIABLE in os.environ or not serves_own_model(settings):
        return True
    may_be_needed = role is Role.ENCODE and settings.registry is not None
    return may_be_needed and not fetch_checkpoint(settings, weights=False).has_tower


app.command()(status)
app.command()(duty)
app.command()(plan)
app.command()(chat)
app.command()(batch)
app.command()(check)
app.command()(bench)
app.add_typer(models.app, name="models")
