"""Each role on a host of its own, as pods are: no loopback and no /dev/shm in common."""

import subprocess

import pytest

from support import tiny
from support.cluster import Cluster
from support.hosts import can_make_hosts, network
from support.media import picture, user

pytestmark = pytest.mark.skipif(not can_make_hosts(), reason="needs root, unshare and ip, to make network namespaces")

ROLES = ("encode", "prefill", "decode")


@pytest.mark.parametrize(
    ("engine_name", "setting", "expected"),
    [("torch", "tcp", "tcp"), ("torch", "auto", "nixl"), pytest.param("vllm", "auto", "nixl", marks=pytest.mark.vllm)],
)
def test_roles_on_separate_hosts_answer_as_the_reference(tiny_vlm, reference, engine_name, setting, expected):
    flags = ["--dtype", "float32", "--device", "cpu", "--threads", 1, "--transport", setting, "--host", "0.0.0.0"]
    guard = ["--allow-insecure"] if setting == "tcp" else ["--cluster-secret", "known to the whole cluster"]
    with (
        network("router", *ROLES) as hosts,
        Cluster(tiny_vlm, engine=engine_name, hosts=hosts) as cluster,
        hosts["router"].entered(),
    ):
        for role in ROLES:
            pool = [] if role == "encode" else ["--kv-cache-size", "16MiB"]
            cluster.start(role, "--port", 9100, *flags, *pool, *guard)
        cluster.start_router([f"{hosts[role].address}:9100" for role in ROLES], *([] if setting == "tcp" else guard))
        before = hosts["decode"].received_bytes()
        batch = [user("Only text."), user(picture(1), "What is this?"), user(picture(2), "and", picture(3, (90, 400)))]
        answers = cluster.chat_at_once(batch * 2, 16)
        for messages, completion in zip(batch * 2, answers, strict=True):
            reference.check(completion, messages, 16)
        cluster.settle()
        assert [node["transports"] for node in cluster.nodes()] == [[expected]] * 3
        assert ["without RDMA" in str(node["fallbacks"]) for node in cluster.nodes()] == [expected == "nixl"] * 3
        assert cluster.count("encode", "features_shm") == 0
        kv_bytes = len(answers[2]["prompt_token_ids"]) // 16 * tiny.KV_BLOCK_BYTES
        assert hosts["decode"].received_bytes() - before > kv_bytes


def test_a_full_dev_shm_stops_nothing(tiny_vlm, reference):
    with network("pod") as hosts, Cluster(tiny_vlm, hosts=dict.fromkeys(("router", *ROLES), hosts["pod"])) as cluster:
        subprocess.run([*hosts["pod"].prefix, "mount", "-t", "tmpfs", "-o", "size=8k", "shm", "/dev/shm"], check=True)
        with hosts["pod"].entered():
            cluster.start_roles([(role, "--dtype", "float32", "--device", "cpu", "--threads", 1) for role in ROLES])
            reference.check(cluster.chat(user(picture(4))), user(picture(4)), 16)
            cluster.settle()
            assert [node["transports"] for node in cluster.nodes()] == [["shm"]] * 3
        assert "/dev/shm cannot take them" in cluster.log() and not hosts["pod"].segments()
