"""`triptych chat`."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer

from common.api.native import Failure
from triptych.client import TriptychError
from triptych.options import fail
from triptych.terminal.questions import data_url, default_model, transcribes
from triptych.terminal.remote import DEFAULT_URL, Key, Remote, Url, printable

_PART_TYPES = {"file": "image_url", "image": "image_url", "video": "video_url", "audio": "audio_url"}
_HELP = (
    "/image, /video or /audio FILE adds a file to your next message, and /file a PDF. "
    "/reset forgets all. /exit or Ctrl-D ends."
)
_Sources = Annotated[list[str] | None, typer.Option(metavar="FILE|URL", help="May be repeated.")]
_Part = dict[str, Any]


def chat(
    prompt: Annotated[
        str | None, typer.Argument(help="It follows the text of a pipe. With neither, a conversation.")
    ] = None,
    file: Annotated[list[str] | None, typer.Option(metavar="FILE|URL", help="A PDF. May be repeated.")] = None,
    image: _Sources = None,
    video: _Sources = None,
    audio: _Sources = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that is served.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: Annotated[int, typer.Option(help="Of each answer.")] = 512,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    url: Url = DEFAULT_URL,
    api_key: Key = None,
) -> None:
    """Ask a running cluster, and watch the answer come. A speech model transcribes each --audio or --video."""
    remote = Remote(url, api_key)
    try:
        fleet = remote.fleet()
        name = model or default_model(fleet, prefers_speech=bool(audio) and prompt is None)
        if name is None:
            raise _error("no model is being served")
        if transcribes(fleet, name):
            return _transcribe(remote, name, [*(audio or ()), *(video or ())])
        given = zip(_PART_TYPES, (file, image, video, audio), strict=True)
        parts = [_media(kind, source) for kind, sources in given for source in sources or ()]
        talk = _Conversation(remote, {"model": name, "max_tokens": max_tokens, "temperature": temperature}, system)
        if prompt is None and sys.stdin.isatty():
            return _converse(talk, parts)
        piped = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig").strip()
        talk.ask(parts, "\n\n".join(filter(None, (piped, prompt))))
    except TriptychError as error:
        fail(printable(error.message))
    except UnicodeError as error:
        fail(f"the prompt is not UTF-8: {error}")


class _Conversation:
    def __init__(self, remote: Remote, fields: dict[str, Any], system: str | None) -> None:
        self._remote = remote
        self._fields = fields
        self._opening = [{"role": "system", "content": system}] if system else []
        self.turns: list[dict[str, Any]] = []

    def ask(self, media: list[_Part], text: str) -> None:
        """A turn that fails or is interrupted is forgotten."""
        if not media and not text:
            raise _error("there is nothing to ask")
        question = {"role": "user", "content": [*media, *([{"type": "text", "text": text}] if text else [])]}
        body = json.dumps(self._fields | {"messages": [*self._opening, *self.turns, question], "stream": True})
        answer, choice, headers = "", dict[str, Any](), {"Content-Type": "application/json"}
        with self._remote.request("POST", "/v1/chat/completions", content=body, headers=headers) as response:
            for event in _events(response):
                (choice,) = event["choices"]
                answer += (more := choice["delta"]["content"])
                _show(more.lstrip() if more.strip() == answer.strip() else more)
        if choice["finish_reason"] == "length":
            typer.secho("(cut short by --max-tokens)", err=True, dim=True)
        self.turns += [question, {"role": "assistant", "content": answer.strip()}]  # templates add their own space


def _converse(talk: _Conversation, media: list[_Part]) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` a history and line editing)
    typer.secho(_HELP, err=True, dim=True)
    while True:
        try:
            line = input("> ").strip()
        except (EOFError, KeyboardInterrupt):
            return typer.echo()
        command, _, source = line.partition(" ")
        try:
            if line == "/exit":
                return None
            if line == "/reset":
                talk.turns, media = [], []
            elif line.startswith("/") and not source:
                typer.echo(_HELP, err=True)
            elif command.startswith("/") and command[1:] in _PART_TYPES:
                media.append(_media(command[1:], source.strip().strip("'\"")))
            elif line:
                sent, media = media, []
                talk.ask(sent, line)
        except TriptychError as error:
            typer.echo(f"error: {printable(error.message)}", err=True)
        except KeyboardInterrupt:
            typer.secho("(stopped)", err=True, dim=True)


def _transcribe(remote: Remote, model: str, sources: list[str]) -> None:
    if not sources:
        raise _error(f"{model} is a speech model. Give it a file with --audio")
    for source in sources:
        form = {"data": {"model": model, "stream": "true"}, "files": {"file": _read(source)}}
        with remote.request("POST", "/v1/audio/transcriptions", **form) as response:
            for event in _events(response):
                _show(event.get("delta", ""))


def _media(kind: str, source: str) -> _Part:
    is_url = source.startswith(("http://", "https://", "data:"))
    url = source if is_url else data_url(_read(source))
    return {"type": _PART_TYPES[kind], _PART_TYPES[kind]: {"url": url}}


def _read(source: str) -> bytes:
    try:
        return Path(source).expanduser().read_bytes()
    except OSError as error:
        raise _error(f"cannot read {source!r}: {error.strerror}") from error


def _events(response: httpx.Response) -> Iterator[dict[str, Any]]:
    """Ends the terminal's line, however the stream ends."""
    try:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                if "error" in (event := json.loads(line.removeprefix("data: "))):
                    raise _error(event["error"]["message"])
                yield event
    finally:
        typer.echo()


def _show(text: str) -> None:
    typer.echo(printable(text), nl=False)


def _error(message: str) -> TriptychError:
    return TriptychError(Failure(kind="Internal", message=message))
