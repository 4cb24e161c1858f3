import pytest

from support.cluster import ALWAYS_HAND_OFF, Cluster


@pytest.fixture(scope="session")
def shared_cluster(tiny_vlm, engine):
    from support import tiny  # late, as in the other conftest.py

    with Cluster(tiny_vlm, engine=engine) as cluster:
        limits = ["--max-body-size", "4MiB", "--max-media-size", "4MiB", "--max-items", 20, "--max-requests", 24]
        limits += ["--media-timeout-s", 2, "--decoder-timeout-s", 5, "--max-duration-s", 100, "--max-video-frames", 20]
        limits += ["--node-wait-s", 200, "--media-networks", "127.0.0.1", *ALWAYS_HAND_OFF]
        compute = ["--dtype", "float32", "--device", "cpu", "--threads", 1]
        cluster.up(*compute, "--kv-cache-size", 160 * tiny.KV_BLOCK_BYTES, *limits, forked=True)
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """One node per role, under `triptych up`. After every test, all its pools must be whole."""
    yield shared_cluster
    shared_cluster.settle()
