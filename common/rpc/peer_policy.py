"""Who belongs to the cluster: whoever knows its secret, is at an address that may be dialled, and keeps answering."""

import hashlib
import math
import threading
from functools import cache
from hmac import compare_digest
from ipaddress import ip_address, ip_network

import msgspec
import zmq
from zmq.utils import z85

from common.rpc.protocol import HEARTBEAT_S

DEFAULT_SILENCE_LIMIT_S = 4
_ZAP_ENDPOINT = "inproc://zeromq.zap.01"
_ZAP_VERSION = b"1.0"


class PeerPolicy(msgspec.Struct, frozen=True):
    secret: str | None = None
    networks: tuple[str, ...] = ()
    silence_limit_s: float = DEFAULT_SILENCE_LIMIT_S

    @property
    def silent_beats(self) -> int:
        """How many heartbeats a peer may miss. They are counted, not timed, so that our own stall condemns nobody."""
        return math.ceil(self.silence_limit_s / HEARTBEAT_S)

    def guard(self, server: zmq.Socket[bytes]) -> None:
        if self.secret:
            server.curve_secretkey = _key_pair(self.secret, "server")[1]
            server.curve_server, server.zap_domain = True, _key_pair(self.secret, "client")[0]
            _check_clients()

    def introduce(self, client: zmq.Socket[bytes]) -> None:
        if self.secret:
            client.curve_serverkey = _key_pair(self.secret, "server")[0]
            client.curve_publickey, client.curve_secretkey = _key_pair(self.secret, "client")

    def check_peer(self, host: str) -> None:
        """Raises ValueError for a host that a message may not make this node dial. A name could stand for any."""
        address = ip_address(host)
        address = getattr(address, "ipv4_mapped", None) or address
        if self.networks and not any(address in ip_network(network) for network in self.networks):
            raise ValueError(f"{address} is outside this node's --peer-networks")
        if not self.networks and (address.is_link_local or address.is_multicast):
            raise ValueError(f"{address} is link-local or multicast, and not in this node's --peer-networks")


DEFAULT_POLICY = PeerPolicy()


@cache
def _key_pair(secret: str, side: str) -> tuple[bytes, bytes]:
    """Public and private. The derivation is slow, because a recorded handshake lets anyone try guesses."""
    private = z85.encode(hashlib.scrypt(secret.encode(), salt=f"triptych {side}".encode(), n=2**14, r=8, p=1, dklen=32))
    return zmq.curve_public(private), private


@cache
def _check_clients() -> None:
    """CURVE alone takes any client's key. ZMQ asks this thread, and a socket's domain is the one key that it takes."""
    handler: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REP)
    handler.bind(_ZAP_ENDPOINT)

    def answer() -> None:
        while True:
            _, request, domain, _, _, mechanism, *credentials = handler.recv_multipart()
            is_ours = mechanism == b"CURVE" and compare_digest(z85.encode(credentials[0]), domain)
            handler.send_multipart([_ZAP_VERSION, request, b"200" if is_ours else b"400", b"", b"", b""])

    threading.Thread(target=answer, name="zap", daemon=True).start()
