"""Processes that start side by side must not be given the same port."""

import pytest

from common.rpc.address import Address, reserve_port


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_reserved_port_goes_only_to_a_server_that_names_it(host):
    reserved = {reserve_port(host) for _ in range(300)}
    assert len(reserved) == 300
    for _ in range(1000):
        with Address(host, 0).listen() as other:
            assert other.getsockname()[1] not in reserved
    with Address(host, min(reserved)).listen() as server:
        assert server.getsockname()[1] == min(reserved)
