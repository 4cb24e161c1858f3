"""The `triptych` command. Each role is imported only when it runs, because torch takes seconds to load."""

import typer

from common.node.process import run_to_exit, set_up_process
from common.node.settings import EngineName
from decode_node.settings import DecodeSettings
from encode_node.settings import EncodeSettings
from prefill_node.settings import PrefillSettings
from router.settings import RouterSettings
from triptych.bench.command import bench
from triptych.options import with_settings
from triptych.settings import UpSettings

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

    launch(settings)


@app.command()
@with_settings(RouterSettings)
def router(settings: RouterSettings) -> None:
    """Run a router: the HTTP API in front of the nodes."""
    set_up_process("router")
    from router.server import serve

    run_to_exit(lambda: serve(settings))


@app.command()
@with_settings(EncodeSettings)
def encode(settings: EncodeSettings) -> None:
    """Run an encode node: media in, embeddings out."""
    set_up_process("encode")
    from encode_node.server import EncodeServer

    run_to_exit(lambda: EncodeServer(settings).serve())


@app.command(context_settings=_PASSES_ON)
@with_settings(PrefillSettings)
def prefill(settings: PrefillSettings) -> None:
    """Run a prefill node: prompts in, KV and the first token out."""
    set_up_process("prefill")
    from prefill_node.server import PrefillServer
    from prefill_node.vllm_server import VllmPrefillServer

    server = VllmPrefillServer if settings.engine is EngineName.VLLM else PrefillServer
    run_to_exit(lambda: server(settings).serve())


@app.command(context_settings=_PASSES_ON)
@with_settings(DecodeSettings)
def decode(settings: DecodeSettings) -> None:
    """Run a decode node: KV in, tokens out."""
    set_up_process("decode")
    from decode_node.server import DecodeServer
    from decode_node.vllm_server import VllmDecodeServer

    server = VllmDecodeServer if settings.engine is EngineName.VLLM else DecodeServer
    run_to_exit(lambda: server(settings).serve())


app.command()(bench)
