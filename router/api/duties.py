"""`POST /v1/fleet/nodes/{id}`: pins a worker's duty, or leaves it to the fleet again."""

from typing import ClassVar

from pydantic import BaseModel, ConfigDict
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Send

from common.api.fleet import NodeDescription
from common.scheduling.duty import DutyChoice
from router.api.endpoint import Endpoint

NODE_ROUTE = "/v1/fleet/nodes/{id}"


class SetDutyBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    duty: DutyChoice


class SetDuty(Endpoint[SetDutyBody]):
    """Pin a worker's duty, or with `auto` let the fleet choose it. With keys, this needs an admin key."""

    body_type = SetDutyBody
    replies: ClassVar = {"application/json": NodeDescription}

    async def answer(self, body: SetDutyBody, request: Request, send: Send) -> None:
        request.state.caller.check_admin()
        node = await self.service.set_duty(request.path_params["id"], body.duty)
        await JSONResponse(node)(request.scope, request.receive, send)
