"""Runs a command that talks to a cluster. It runs in this process, which saves the start of an interpreter."""

from typer.testing import CliRunner

from triptych.cli import app


def run(cluster, *arguments, **options):
    return CliRunner().invoke(app, [*map(str, arguments), "--url", cluster.url], catch_exceptions=False, **options)
