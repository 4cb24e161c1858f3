"""A host and port."""

import re
import socket
from ipaddress import ip_address
from typing import NamedTuple, Self

from common.errors import StartupError

_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|(\w[\w.-]*)):([0-9]{1,5})", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _ADDRESS.fullmatch(text)
        if match is None or not 0 < int(match[3]) < 65_536:
            raise ValueError(f"{text[:100]!r} is not HOST:PORT")
        return cls(match[1] or match[2], int(match[3]))

    def listen(self) -> socket.socket:
        try:
            return socket.create_server(self, family=socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        except OSError as error:
            raise StartupError(f"cannot listen on {self}: {error.strerror}") from error

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    try:
        return all(ip_address(entry[4][0]).is_loopback for entry in socket.getaddrinfo(host, None))
    except OSError as error:
        raise StartupError(f"cannot listen on {host}: {error.strerror}") from error


def reserve_port(host: str = "127.0.0.1") -> int:
    """A port for a process that will take seconds to start.

    It is left in TIME_WAIT, so that for a minute the kernel gives it only to a server that asks for it by number.
    """
    with Address(host, 0).listen() as server:
        port: int = server.getsockname()[1]
        with socket.create_connection((own_host(host), port)):
            server.accept()[0].close()
    return port


def own_host(listening_on: str) -> str:
    """Where a process on the same machine connects."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listening_on, listening_on)
