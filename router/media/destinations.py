"""Where a client's URL may send the router."""

from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from common.config.settings import listed

_NAT64 = ip_network("64:ff9b::/96")
# Clouds answer with their own services here, and `ipaddress` takes them for public.
_NOT_PUBLIC = [ip_network(network) for network in ("168.63.129.16/32", "192.0.0.0/24", "fec0::/10")]


class Destinations:
    """The checks raise ValueError. They do not tell the client what a name resolves to."""

    def __init__(self, hosts: str, networks: str) -> None:
        self._hosts = listed(hosts)
        self._networks = [ip_network(network) for network in listed(networks)]

    def check_host(self, host: str) -> None:
        if self._hosts and not any(fnmatchcase(host.rstrip(".").lower(), pattern) for pattern in self._hosts):
            raise ValueError("the URL's host is not among the server's --media-hosts")

    def check_address(self, text: str) -> None:
        address = _unwrapped(ip_address(text))
        if not _is_public(address) and not any(address in network for network in self._networks):
            raise ValueError("the URL leads to a private or local address, outside the server's --media-networks")


def _unwrapped(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """Some IPv6 addresses lead to an IPv4 address that they contain."""
    if isinstance(address, IPv4Address):
        return address
    return (
        IPv4Address(address.packed[-4:]) if address in _NAT64 else address.ipv4_mapped or address.sixtofour or address
    )


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    is_special = address.is_multicast or address.is_reserved or any(address in network for network in _NOT_PUBLIC)
    return address.is_global and not is_special
