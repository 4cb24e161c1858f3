"""schemathesis sends what the OpenAPI document allows, and what it forbids, and checks each reply against it."""

import pytest
import schemathesis
from hypothesis import HealthCheck, assume, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from support.media import picture, user

CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
LENGTHS = {"/v1/responses": "max_output_tokens"} | dict.fromkeys(
    ["/v1/chat/completions", "/v1/completions", "/v1/execute", "/v1/messages"], "max_tokens"
)
PATHS = [*LENGTHS, "/v1/audio/transcriptions", "/tokenize", "/detokenize"]
pytestmark = pytest.mark.parametrize("engine", ["torch"], indirect=True)


@pytest.fixture
def document(cluster):
    return schemathesis.openapi.from_url(f"{cluster.url}/openapi.json")


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
@pytest.mark.parametrize("path", PATHS)
def test_generated_requests(cluster, document, path, mode):
    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    @given(document[path]["POST"].as_strategy(generation_mode=mode))
    def send(case):
        assume("http" not in repr(case.body).lower())  # the router would fetch it
        if isinstance(case.body, dict):
            case.body["model"] = cluster.model  # or nearly all would end at the 404
            if "n" in case.body and case.body["n"] in range(3, 129):
                case.body["n"] = 2
            holder = case.body.setdefault("sampling", {}) if path == "/v1/execute" else case.body
            if path in LENGTHS and isinstance(holder, dict) and holder.get(LENGTHS[path]) is None:
                holder[LENGTHS[path]] = 8  # or each answer would fill the context
        case.call_and_validate(checks=CHECKS, timeout=200)

    send()


def test_real_replies_follow_the_document(cluster, document):
    document.validate()
    tools = {"tools": [{"type": "function", "function": {"name": "clock"}}], "tool_choice": "required"}
    chat = cluster.body(user(picture(60)), 60, logprobs=True, top_logprobs=1, parallel_tool_calls=False, **tools)
    text = {"model": cluster.model, "prompt": "Hi", "logprobs": 1, "return_token_ids": True}
    batch = {"request_id": "r", "model": cluster.model, "messages": user("Hi"), "sampling": {"max_tokens": 4}}
    bodies = {"/v1/chat/completions": chat, "/v1/completions": text, "/v1/execute": batch}
    bodies["/v1/responses"] = {"input": "Hi", "max_output_tokens": 4}
    bodies["/v1/messages"] = {"messages": user("Hi"), "max_tokens": 4}
    for path, body in bodies.items():
        for stream in (False, True):
            case = document[path]["POST"].Case(body=body | {"stream": stream})
            assert case.call_and_validate(checks=CHECKS).status_code == 200
    for path in ("/v1/models", "/v1/fleet", "/health", "/ready", "/metrics"):
        assert document[path]["GET"].Case().call_and_validate(checks=CHECKS).status_code == 200
    assert "openapi.json" in cluster.http.get("/docs").text
