"""When UCX's send function is replaced. Each case has its own process, because a loaded library stays loaded."""

import json
import os
import subprocess
import sys

import pytest

from common.transfer.ucx import may_use_tcp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NIXL is for Linux")

_SCRIPT = """
import ctypes, json, nixl
from common.transfer import ucx
def load_ucx():
    nixl.nixlAgent("test", nixl.nixlAgentConfig()).getPluginParams("UCX")
{before}
patch = ucx.survive_dead_readers()
print(json.dumps([patch.workaround, patch.fallback, any("ucx_send" in path.name for path in ucx._loaded_files())]))
load_ucx()
"""


def run(before="", **environment):
    command = [sys.executable, "-c", _SCRIPT.format(before=before)]
    environment = os.environ | {"UCX_TLS": "tcp"} | environment
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return *json.loads(result.stdout.splitlines()[0]), result.stderr


def test_the_ucx_that_nixl_loads_calls_the_replacement():
    workaround, fallback, _, linker_log = run(LD_DEBUG="bindings")
    assert "UCX 1." in workaround and fallback is None
    (binding,) = [line for line in linker_log.splitlines() if "libuct-" in line and "`ucs_socket_send_nb'" in line]
    assert "ucx_send-" in binding


def test_nothing_is_replaced_or_reported_without_tcp():
    assert run(UCX_TLS="sm,self", CC="no-such-compiler")[:3] == (None, None, False)


@pytest.mark.parametrize(
    ("before", "environment", "reason"),
    [
        ("", {"CC": "no-such-compiler"}, "could not be built"),
        ("ucx._LAST_CHECKED = 1, 9", {}, "newer"),
        ("load_ucx()", {}, "loaded before"),
        ("ctypes.CDLL(str(next(ucx._find_plugin().parents[2].glob('*/libucs-*'))), ctypes.RTLD_GLOBAL)", {}, "another"),
    ],
)
def test_a_replacement_that_is_not_in_effect_is_a_fallback(before, environment, reason):
    workaround, fallback, *_ = run(before, **environment)
    assert workaround is None and reason in fallback


def test_which_settings_allow_tcp():
    assert all(map(may_use_tcp, ["all", "tcp", "rc,tcp,cuda", "^cuda_ipc"]))
    assert not any(map(may_use_tcp, ["ib,cuda", "^tcp", "^sm,tcp"]))
