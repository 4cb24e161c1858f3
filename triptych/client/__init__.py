"""A typed async client for the native API and `POST /v1/execute`. See docs/use/native.md."""

from common.api.execute import (
    ExecuteBatch,
    ExecuteChunk,
    ExecuteMessage,
    ExecuteReply,
    ExecuteSampling,
    ImageBase64,
    ImageUrl,
    Text,
)
from common.api.fields import Usage
from common.api.fleet import FleetDescription
from common.api.native import Message, Progress, Sampling, Tokens
from triptych.client.client import Client
from triptych.client.errors import ConnectionLostError, TriptychError

__all__ = [
    "Client",
    "ConnectionLostError",
    "ExecuteBatch",
    "ExecuteChunk",
    "ExecuteMessage",
    "ExecuteReply",
    "ExecuteSampling",
    "FleetDescription",
    "ImageBase64",
    "ImageUrl",
    "Message",
    "Progress",
    "Sampling",
    "Text",
    "Tokens",
    "TriptychError",
    "Usage",
]
