"""`POST /v1/load_lora_adapter` and `/v1/unload_lora_adapter`, as vLLM has them."""

from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import Send

from common.config.settings import MODEL_NAME
from router.api.endpoint import Endpoint

LOAD_ROUTE, UNLOAD_ROUTE = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


class UnloadAdapterBody(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    lora_name: Annotated[str, Field(min_length=1, max_length=200, pattern=MODEL_NAME)]
    lora_int_id: int | None = None
    """vLLM takes it and ignores it."""


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00-\x1f]+$")]
    """A hub id, or a folder with the same path on every host."""
    load_inplace: bool = False
    """Replace the adapter of that name."""
    is_3d_lora_weight: Literal[False] = False
    model: str | None = None
    """Its base, if several models are served."""


class LoadAdapter(Endpoint[LoadAdapterBody]):
    """Serve a LoRA adapter under a name of its own. With keys, this needs an admin key."""

    body_type = LoadAdapterBody
    replies: ClassVar = {"text/plain": str}

    async def answer(self, body: LoadAdapterBody, request: Request, send: Send) -> None:
        request.state.caller.check_admin()
        await self.service.adapters.load(body.lora_name, body.lora_path, body.model, body.load_inplace)
        reply = PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")
        await reply(request.scope, request.receive, send)


class UnloadAdapter(Endpoint[UnloadAdapterBody]):
    """Stop serving a LoRA adapter. With keys, this needs an admin key."""

    body_type = UnloadAdapterBody
    replies: ClassVar = {"text/plain": str}

    async def answer(self, body: UnloadAdapterBody, request: Request, send: Send) -> None:
        request.state.caller.check_admin()
        self.service.adapters.unload(body.lora_name)
        reply = PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")
        await reply(request.scope, request.receive, send)
