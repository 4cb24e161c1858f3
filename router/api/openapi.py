"""The OpenAPI document, made from the types that the routes read and write."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter

from common.api.fleet import FleetDescription
from common.release import release
from router.api.anthropic.replies import AnthropicErrorBody
from router.api.duties import NODE_ROUTE
from router.api.endpoint import Endpoint
from router.api.errors import is_anthropic
from router.api.qos import UrgencyHeaders
from router.api.replies import ErrorBody, ModelCard, ModelList, Probe, Version
from router.balance.measurements import Measurements

PROBES = ("/health", "/ready")

_JSON = "application/json"
_DESCRIPTION = (
    "In a streamed reply, the schema is that of each event or line. "
    "The native API is a WebSocket at `/v1/native`, which OpenAPI cannot describe."
)
_ERRORS = {
    400: "The request is invalid, or asks for something that is not supported.",
    401: "The API key is missing or wrong.",
    403: "The key may not use this priority.",
    404: "The model is not served.",
    408: "The body stalled.",
    413: "The body is too large.",
    429: "The key is at a limit, or the deadline cannot be met.",
    500: "A node failed the request.",
    503: "A queue is full, or a role has no node.",
    504: "No token came in time.",
}
_READS: dict[str, tuple[str, object, list[int]]] = {
    "/v1/models": ("List the served models.", ModelList, [401]),
    "/v1/models/{name}": ("Describe one served model.", ModelCard, [401, 404, 503]),
    "/v1/fleet": ("Describe the models, the registry and the nodes.", FleetDescription, [401]),
    "/v1/fleet/measurements": ("Each model's step costs and recent traffic.", list[Measurements], [401]),
    "/version": ("The router's release.", Version, [401]),
    "/health": ("Whether the router runs.", Probe, []),
    "/ready": ("Whether a model can be served.", Probe, [503]),
}


def describe_api(endpoints: Mapping[str, Endpoint[Any]], models: list[str], needs_key: bool) -> dict[str, Any]:
    kinds: list[Any] = [ErrorBody, AnthropicErrorBody, str, *(reply for _, reply, _ in _READS.values())]
    kinds += [kind for endpoint in endpoints.values() for kind in (endpoint.body_type, *endpoint.replies.values())]
    schemas, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter[Any](kind)) for kind in kinds],
        ref_template="#/components/schemas/{model}",
    )

    def content(replies: Mapping[str, object]) -> dict[str, Any]:
        return {media: {"schema": _framed(media, schemas[kind, "validation"])} for media, kind in replies.items()}

    def operation(path: str, summary: object, replies: Mapping[str, object], errors: list[int]) -> dict[str, Any]:
        responses = {"200": {"description": "Success.", "content": content(replies)}}
        failure = content({_JSON: AnthropicErrorBody if is_anthropic(path) else ErrorBody})
        responses |= {str(code): {"description": _ERRORS[code], "content": failure} for code in errors}
        security: list[dict[str, list[str]]] = [{"key": []}] if needs_key and path not in PROBES else []
        return {"summary": summary, "responses": responses, "security": security}

    headers = UrgencyHeaders.model_json_schema()["properties"].items()
    paths: dict[str, Any] = {}
    for path, endpoint in endpoints.items():
        post = operation(path, endpoint.__doc__, endpoint.replies, list(_ERRORS))
        post["requestBody"] = {"required": True, "content": content({endpoint.body_media_type: endpoint.body_type})}
        post["parameters"] = [{"name": name, "in": "header", "schema": schema["anyOf"][0]} for name, schema in headers]
        definitions["$defs"][endpoint.body_type.__name__]["properties"].get("model", {})["examples"] = models
        paths[path] = {"post": post}
    for path, (summary, reply, errors) in _READS.items():
        paths[path] = {"get": operation(path, summary, {_JSON: reply}, errors)}
    paths["/metrics"] = {"get": operation("/metrics", "Metrics for Prometheus.", {"text/plain": str}, [401])}
    in_path = {"in": "path", "required": True, "schema": {"type": "string"}}
    paths["/v1/models/{name}"]["get"]["parameters"] = [{"name": "name", **in_path}]
    paths[NODE_ROUTE]["post"]["parameters"] = [{"name": "id", **in_path}]
    return {
        "openapi": "3.1.0",
        "info": {"title": "Triptych", "version": release(), "description": _DESCRIPTION},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _framed(media_type: str, schema: dict[str, Any]) -> dict[str, Any]:
    if media_type != "text/event-stream":
        return schema
    data = {"anyOf": [{"const": "[DONE]"}, {"type": "string", "contentMediaType": _JSON, "contentSchema": schema}]}
    return {"type": "object", "properties": {"data": data}, "required": ["data"]}
