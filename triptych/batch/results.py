"""The output file, which is also the record of what is done. Each result is one line, written at once."""

import fcntl
import json
import shutil
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from common.errors import StartupError
from triptych.batch.jobs import Job

_BEGINNING = b'{"id": "batch_req_'


class Results:
    def __init__(self, file: BinaryIO, done: dict[str, bool]) -> None:
        self.done = done
        """By id, whether it has failed."""
        self.first_error: str | None = None
        self._file = file

    @property
    def failed(self) -> int:
        return sum(self.done.values())

    def add(self, job: Job, response: dict[str, Any] | None, error: dict[str, str] | None) -> None:
        line = json.dumps(
            {"id": job.id, "custom_id": job.custom_id, "response": response, "error": error}, ensure_ascii=False
        )
        self._file.write(f"{line}\n".encode(errors="backslashreplace"))
        self._file.flush()
        self.done[job.id] = error is not None
        if error and not self.first_error:
            self.first_error = ": ".join(filter(None, (job.custom_id, error["message"])))


@contextmanager
def opened(path: Path, wanted: Container[str], retry_failed: bool) -> Iterator[Results]:
    """It drops a line that an interruption cut short, and the failures of requests that have been edited since."""
    with _locked(path) as file:
        done, dropped = {}, set()
        for number, line in enumerate(file):
            result = _parse(path, line)
            if result is None or (result["error"] and (retry_failed or result["id"] not in wanted)):
                dropped.add(number)
            elif result["id"] in wanted:
                done[result["id"]] = bool(result["error"])
            else:
                raise StartupError(
                    f"{path} has a result for {result['custom_id']!r} that this batch does not ask for. "
                    "The request has changed or gone: name another output file, or delete that line"
                )
        if not dropped:
            yield Results(file, done)
            return
        with _locked(path.with_name(f"{path.name}.new")) as kept:
            kept.truncate(0)
            file.seek(0)
            kept.writelines(line for number, line in enumerate(file) if number not in dropped)
            kept.flush()
            shutil.copymode(path, kept.name)
            Path(kept.name).replace(path)
            yield Results(kept, done)


@contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    with path.resolve().open("ab+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another run is writing {path}") from None
        file.seek(0)
        yield file


def _parse(path: Path, line: bytes) -> dict[str, Any] | None:
    """None for what is to be left out."""
    if not line.strip() or (not line.endswith(b"\n") and line.startswith(_BEGINNING[: len(line)])):
        return None
    try:
        result = json.loads(line)
        return {name: result[name] for name in ("id", "custom_id", "error")}
    except (ValueError, KeyError, TypeError):
        raise StartupError(f"{path} exists, and is not the output of a batch") from None
