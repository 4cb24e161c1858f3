"""Reads a request's priority and deadline from its body or, failing that, its headers, and its cache salt."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from starlette.requests import Request

from common.api.fields import CacheSalt, Seconds, Strict
from common.scheduling.tenant import Priority, Tenant
from router.auth.keys import Caller
from router.budget import Claim
from router.request import Qos

AnyCasePriority = Annotated[
    Literal["background", "normal", "interactive"],
    BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value),
]


class Urgency(Strict):
    priority: AnyCasePriority | None = None
    deadline_s: Seconds | None = None
    """The request is refused, before any work starts, unless it is expected to finish in this time."""
    cache_salt: CacheSalt | None = None
    """Only requests with the same one share cached prompts and media."""


class UrgencyHeaders(Strict):
    priority: AnyCasePriority | None = Field(None, alias="X-Triptych-Priority")
    deadline_s: Seconds | None = Field(None, alias="X-Triptych-Deadline-S")


def presumed_tenant(request: Request) -> Tenant:
    """Until the body has been read, which may name another priority. What is wrong with the header is said later."""
    caller: Caller = request.state.caller
    asked = Priority.__members__.get(request.headers.get("x-triptych-priority", "").upper(), Priority.NORMAL)
    return caller.tenant(min(asked, caller.max_priority))


def http_qos(
    request: Request, priority: str | None, deadline_s: float | None, cache_salt: str | None, estimated_tokens: int = 1
) -> Qos:
    names = (str(field.alias) for field in UrgencyHeaders.model_fields.values())
    headers = UrgencyHeaders.model_validate({name: request.headers.get(name) for name in names})
    priority, deadline_s = priority or headers.priority, headers.deadline_s if deadline_s is None else deadline_s
    return qos_of(request.state.caller, request.state.claim, priority, deadline_s, cache_salt, estimated_tokens)


def qos_of(
    caller: Caller,
    claim: Claim,
    priority: str | None,
    deadline_s: float | None,
    cache_salt: str | None,
    estimated_tokens: int = 1,
) -> Qos:
    claim.tenant = caller.tenant(Priority[priority.upper()] if priority else None)
    return Qos(claim.tenant, caller.limits, deadline_s, max(1, estimated_tokens), caller.salt(cache_salt), claim)
