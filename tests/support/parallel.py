"""A pytest plugin that keeps the workers of pytest-xdist from disturbing each other."""

import ctypes
import os
import subprocess

import pytest

_MOUNT_NAMESPACE = 0x20000
_MOUNT_OWN_SHM = "mount --make-rslave / && mount -t tmpfs shm /dev/shm"
_WORKERS = 2  # each cluster is several busy processes, and holds gigabytes


def pytest_xdist_auto_num_workers():
    """Tests assert that /dev/shm is left empty, so each worker needs its own, which takes root."""
    probe = subprocess.run(f"unshare --mount sh -c '{_MOUNT_OWN_SHM}'", shell=True, capture_output=True)
    return _WORKERS if probe.returncode == 0 and len(os.sched_getaffinity(0)) >= _WORKERS else 0


def set_up_worker():
    """Call this before torch is imported."""
    # OpenMP's threads would spin while they wait for one that the other worker keeps from its core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Linux shares the cores evenly between sessions, so one worker's busy cluster cannot starve the other.
    os.setsid()
    assert ctypes.CDLL(None).unshare(_MOUNT_NAMESPACE) == 0, "parallel tests need root"
    subprocess.run(_MOUNT_OWN_SHM, shell=True, check=True)


@pytest.hookimpl(tryfirst=True)  # before pytest-xdist reads the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if group := _group(item):
            item.add_marker(pytest.mark.xdist_group(group))


def _group(item):
    """Tests that share a cluster run on one worker, in their order. So does each file of unit tests."""
    if "shared_cluster" in item.fixturenames:
        return "shared_cluster"
    if item.path.parent.name == "cluster" and "cluster" not in item.fixturenames:
        return None
    layout = item.callspec.params.get("cluster") if hasattr(item, "callspec") else None
    if layout and layout.engine == "vllm":
        return str(layout)
    return item.parent.name  # torch's layouts together, so that the reference answers each question once
