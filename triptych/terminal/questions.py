"""What `triptych chat` and `triptych batch` ask in the same way."""

import base64

from common.api.fleet import FleetDescription


def default_model(fleet: FleetDescription, prefers_speech: bool) -> str | None:
    """The first that is served, of that kind if there is one."""
    served = sorted(
        (each for each in fleet.models if each.current), key=lambda each: each.transcribes != prefers_speech
    )
    return served[0].name if served else None


def transcribes(fleet: FleetDescription, model: str) -> bool:
    """`model` is NAME or NAME@REVISION."""
    return any(each.transcribes and each.name in (model, model.rpartition("@")[0]) for each in fleet.models)


def data_url(content: bytes) -> str:
    """It names no type, because the router tells that from the content."""
    return f"data:;base64,{base64.b64encode(content).decode()}"
