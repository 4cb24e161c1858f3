"""Reads a request's priority and deadline from its body or, failing that, its headers."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from starlette.requests import Request

from common.api.fields import Seconds, Strict
from common.scheduling.tenant import Priority
from router.auth.keys import Caller
from router.request import Qos

AnyCasePriority = Annotated[
    Literal["background", "normal", "interactive"],
    BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value),
]


class Urgency(Strict):
    priority: AnyCasePriority | None = None
    deadline_s: Seconds | None = None
    """The request is refused, before any work starts, unless it is expected to finish in this time."""


class UrgencyHeaders(Strict):
    priority: AnyCasePriority | None = Field(None, alias="X-Triptych-Priority")
    deadline_s: Seconds | None = Field(None, alias="X-Triptych-Deadline-S")


def http_qos(request: Request, priority: str | None, deadline_s: float | None, estimated_tokens: int = 1) -> Qos:
    names = (str(field.alias) for field in UrgencyHeaders.model_fields.values())
    headers = UrgencyHeaders.model_validate({name: request.headers.get(name) for name in names})
    deadline_s = headers.deadline_s if deadline_s is None else deadline_s
    return qos_of(request.state.caller, priority or headers.priority, deadline_s, estimated_tokens)


def qos_of(caller: Caller, priority: str | None, deadline_s: float | None, estimated_tokens: int = 1) -> Qos:
    tenant = caller.tenant(Priority[priority.upper()] if priority else None)
    return Qos(tenant, caller.limits, deadline_s, max(1, estimated_tokens))
