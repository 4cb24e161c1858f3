"""Which addresses a media URL or a peer's message may lead to. None of those listed here is dialled."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from common.api.fields import SplitText
from common.rpc.peer_policy import PeerPolicy
from router.budget import Claim
from router.media.destinations import Destinations
from router.media.download import Downloader
from router.settings import ServingSettings

PRIVATE = """127.0.0.1 127.9.9.9 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 192.0.0.192
168.63.129.16 198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fec0::1 fd00:ec2::254 ff02::1 ::ffff:10.0.0.1
::10.0.0.1 64:ff9b::169.254.169.254 64:ff9b:1::1 2002:7f00:1:: 2001::1"""


@pytest.mark.parametrize("address", PRIVATE.split())
def test_private_and_local_addresses_are_refused(address):
    with pytest.raises(ValueError, match="--media-networks"):
        Destinations("", "").check_address(address)


def test_public_and_allowed_addresses_pass_and_no_others():
    destinations = Destinations("", "10.1.0.0/16,fd00::/64")
    for address in (
        "93.184.215.14",
        "2606:2800::1",
        "64:ff9b::93.184.215.14",
        "10.1.2.3",
        "::ffff:10.1.2.3",
        "fd00::2",
    ):
        destinations.check_address(address)
    with pytest.raises(ValueError, match="private"):
        destinations.check_address("10.2.0.1")


def test_an_allow_list_of_hosts_matches_whole_names():
    destinations = Destinations(
        ServingSettings(media_hosts="Example.com, *.cdn.example, bücher.example").media_hosts, ""
    )
    for host in ("example.com", "EXAMPLE.com.", "a.b.cdn.example", "xn--bcher-kva.example"):
        destinations.check_host(host)
    for host in ("example.com.evil.example", "notexample.com", "cdn.example", "xcdn.example"):
        with pytest.raises(ValueError, match="--media-hosts"):
            destinations.check_host(host)


@pytest.mark.parametrize("entry", [".example.com", "example.com:8080", "https://example.com"])
def test_a_host_that_could_never_match_is_named(entry):
    with pytest.raises(ValueError, match="is not a host"):
        ServingSettings(media_hosts=f"::1,{entry}")


def test_a_name_that_changes_its_address_after_the_check_gets_no_request(monkeypatch):
    answers, resolve = iter(["127.0.0.2", "127.0.0.1"]), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **options: resolve(next(answers), *rest, **options))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url, into = SplitText([f"http://a.test:{server.getsockname()[1]}/"]), SimpleNamespace(claim=Claim())
        download = Downloader(5, Destinations("", "127.0.0.2")).get(url, into)
        with pytest.raises(ValueError, match="private"):
            asyncio.run(download)
        assert server.accept()[0].recv(1) == b""


@pytest.mark.parametrize(
    ("networks", "allowed", "refused"),
    [
        ((), ["10.0.0.1", "::1"], ["169.254.169.254", "::ffff:169.254.169.254", "fe80::1", "224.0.0.1", "a.test"]),
        (("10.0.0.0/8", "169.254.1.0/24"), ["10.0.0.1", "169.254.1.2"], ["127.0.0.1", "169.254.169.254", "::1"]),
    ],
)
def test_where_a_message_may_send_a_node(networks, allowed, refused):
    for host in allowed:
        PeerPolicy(None, networks).check_peer(host)
    for host in refused:
        with pytest.raises(ValueError, match=r"--peer-networks|address"):
            PeerPolicy(None, networks).check_peer(host)
