"""API keys, from the flags and from the `[keys]` tables of a TOML file."""

import secrets
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import msgspec
from blake3 import blake3
from pydantic import BeforeValidator, Field

from common.config.registry import Table, read_tables
from common.errors import StartupError
from common.scheduling.tenant import Priority, Tenant
from router.auth.limits import RateLimits
from router.errors import RequestError
from router.settings import ServingSettings


class Key(Table):
    key: str = Field(min_length=1)
    weight: float = Field(default=1, ge=1e-3, le=1e6)
    admin: bool = False
    private_cache: bool = False
    max_priority: Annotated[
        Literal["background", "normal", "interactive"], BeforeValidator(lambda name: str(name).lower())
    ] = "interactive"
    requests_per_minute: int | None = Field(default=None, ge=1)
    tokens_per_minute: int | None = Field(default=None, ge=1)


@dataclass(frozen=True)
class Caller:
    name: str
    limits: RateLimits
    weight: float = 1
    is_admin: bool = True
    max_priority: Priority = Priority.INTERACTIVE
    own_salt: bytes = b""

    def salt(self, cache_salt: str | None) -> bytes:
        """No `cache_salt` leads into, or out of, the caches of a key that has its own."""
        if not (self.own_salt or cache_salt):
            return b""
        return blake3(msgspec.msgpack.encode((self.own_salt, cache_salt))).digest()

    def tenant(self, priority: Priority | None) -> Tenant:
        priority = min(Priority.NORMAL, self.max_priority) if priority is None else priority
        if priority > self.max_priority:
            message = f"this key's highest priority is {self.max_priority.name.lower()}"
            raise RequestError(message, status=403, code="permission_denied", param="priority")
        return Tenant(self.name, self.weight, priority)

    def check_admin(self) -> None:
        if not self.is_admin:
            raise RequestError("only an admin key may change models or duties", status=403, code="permission_denied")


class Keyring:
    def __init__(self, settings: ServingSettings) -> None:
        def limits(requests: int | None = None, tokens: int | None = None) -> RateLimits:
            return RateLimits(requests or settings.requests_per_minute, tokens or settings.tokens_per_minute)

        self._anyone = Caller(secrets.token_hex(4), limits())
        self._callers: dict[bytes, Caller] = {}
        for name, key in read_keys(settings).items():
            if _digest(key.key.encode()) in self._callers:
                raise StartupError(f"the key {name} is the same as another")
            own = limits(key.requests_per_minute, key.tokens_per_minute)
            salt = f"key {name}".encode() if key.private_cache else b""
            caller = Caller(name, own, key.weight, key.admin, Priority[key.max_priority.upper()], salt)
            self._callers[_digest(key.key.encode())] = caller

    @property
    def has_keys(self) -> bool:
        return bool(self._callers)

    def caller(self, authorization: str, connection: object) -> Caller:
        """Without keys, each connection is a client, and all share one set of limits."""
        if not self.has_keys:
            return replace(self._anyone, name=f"{self._anyone.name} {connection}")
        scheme, _, given = authorization.partition(" ")
        caller = self._callers.get(_digest(given.encode("latin-1")))
        if scheme.lower() != "bearer" or caller is None:
            raise RequestError("the API key is missing or wrong", status=401, code="invalid_api_key")
        return caller


def read_keys(settings: ServingSettings) -> dict[str, Key]:
    keys = read_tables(settings.keys_file, "keys", Key)
    if settings.api_key and settings.api_key != settings.admin_key:
        keys["--api-key"] = Key(key=settings.api_key)
    if settings.admin_key:
        keys["--admin-key"] = Key(key=settings.admin_key, admin=True)
    return keys


def _digest(key: bytes) -> bytes:
    """Looking a digest up takes a time that tells nothing about the keys."""
    return blake3(key).digest()
