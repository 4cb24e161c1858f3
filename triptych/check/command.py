"""The command line of `triptych check`."""

from typing import Annotated

import typer

from common.config.checkpoint import fetch_checkpoint
from common.config.settings import Dtype, NodeSettings
from common.errors import StartupError, summary
from triptych.client import TriptychError
from triptych.options import fail
from triptych.terminal.remote import DEFAULT_URL, Key, Remote, Url, printable


def check(
    model: Annotated[str, typer.Argument(help="Hub id or folder.")],
    name: Annotated[
        str | None, typer.Option(help="What the cluster calls it. Default: MODEL, or its only one.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="Branch, tag or commit of a hub model.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="Of each answer.")] = 24,
    dtype: Annotated[Dtype, typer.Option(help="Of the reference. auto: the checkpoint's.")] = Dtype.FLOAT32,
    device: Annotated[str, typer.Option(help="Of the reference.")] = "cpu",
    trust_remote_code: Annotated[bool, typer.Option(help="Run the Python code that comes with the model.")] = False,
    url: Url = DEFAULT_URL,
    api_key: Key = None,
) -> None:
    """Compare a running cluster's tokens with those of transformers, which runs the whole model here."""
    remote = Remote(url, api_key)
    try:
        fleet = remote.fleet()
    except TriptychError as error:
        fail(printable(error.message))
    served = [each.name for each in fleet.models if each.current]
    name = name or (served[0] if len(served) == 1 else model)
    dtypes = {each.variant.rpartition(" ")[0] for node in fleet.nodes for each in node.models if each.name == name}
    if not dtypes:
        fail(printable(f"no node serves {name}. Give one of these as --name: {', '.join(served) or 'none is ready'}"))

    from triptych.check.compare import EXACT_MARGIN, ROUNDED_MARGIN, compare
    from triptych.check.reference import Reference

    try:
        settings = NodeSettings.model_construct(model=model, revision=revision, trust_remote_code=trust_remote_code)
        checkpoint = fetch_checkpoint(settings, weights=True, merges=False)
        if checkpoint.transcribes:
            fail(f"{model} only transcribes, which this command does not check")
        reference = Reference(checkpoint, dtype.value, device)
    except StartupError as error:
        fail(str(error))
    except (OSError, RuntimeError, ValueError, ImportError, AssertionError) as error:  # the last: torch lacks CUDA
        fail(f"transformers cannot load {model} here: {summary(error)}")
    is_exact = dtypes == {Dtype.FLOAT32} and dtype is Dtype.FLOAT32
    margin, failed = EXACT_MARGIN if is_exact else ROUNDED_MARGIN, 0
    typer.echo(
        printable(f"{name} runs in {', '.join(sorted(dtypes))}. A token may lie {margin:g} below the best logit.")
    )
    for verdict in compare(remote, name, reference, max_tokens, margin):
        typer.echo(printable(f"{'ok' if verdict.passed else 'FAILED':8}{verdict.case:12}{verdict.text}"))
        failed += not verdict.passed
    if failed:
        fail(f"{failed} of the cases failed")
