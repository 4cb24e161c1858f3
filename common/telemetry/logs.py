"""Log lines, for people or as JSON. A line about a request gets its id with `extra=about(id)`."""

import json
import logging
from datetime import UTC, datetime
from enum import StrEnum

LOG_VARIABLE = "_TRIPTYCH_LOG"
"""Set by every process to its log's format and its name, for vLLM's ranks."""


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"


def about(request_id: str, **fields: object) -> dict[str, object]:
    return {"fields": {name: value for name, value in {"request_id": request_id, **fields}.items() if value != ""}}


def log_handler(process: str, style: LogFormat, prefix: str = "") -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process, style, prefix))
    return handler


class _Formatter(logging.Formatter):
    def __init__(self, process: str, style: LogFormat, prefix: str) -> None:
        super().__init__(f"{prefix}%(message)s")
        self._process, self._is_json = process, style is LogFormat.JSON

    def format(self, record: logging.LogRecord) -> str:
        message, fields = super().format(record), getattr(record, "fields", {})
        if self._is_json:
            time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            head = {"time": time, "level": record.levelname.lower(), "process": self._process, "message": message}
            return json.dumps(head | fields)
        tail = "".join(f" {name}={value}" for name, value in fields.items())
        return f"{self.formatTime(record, '%H:%M:%S')} {self._process}: {message}{tail}"
