import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from common.config.registry import read_registry
from common.errors import StartupError
from common.release import release
from common.rpc.address import reserve_port
from router.settings import RouterSettings
from triptych.children import plan_cluster
from triptych.cli import app
from triptych.flag_names import flag
from triptych.options import load_settings
from triptych.settings import UpSettings


def refusal(*arguments):
    result = subprocess.run([sys.executable, "-m", "triptych", *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode != 0 and "Traceback" not in result.stderr
    return result.stderr


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    config = tmp_path / "triptych.toml"
    config.write_text('port = 1\nencode = 2\ndecode = 3\nkv-cache-size = "1MiB"\nnode = ["a:1"]\n', "utf-8-sig")
    monkeypatch.setenv("TRIPTYCH_PORT", "4")
    monkeypatch.setenv("TRIPTYCH_ENCODE", "5")
    settings = load_settings(UpSettings, {"port": 6, "encode": None}, config)
    assert (settings.port, settings.encode, settings.decode, settings.kv_cache_size) == (6, 5, 3, 1 << 20)
    monkeypatch.setenv("TRIPTYCH_NODE", "b:2, [::1]:3")
    assert load_settings(RouterSettings, {}, config).node == ["b:2", "[::1]:3"]


def test_bad_settings_are_named(tmp_path):
    (config := tmp_path / "triptych.toml").write_text("prot = 1")
    with pytest.raises(StartupError, match="unknown keys: prot"):
        load_settings(UpSettings, {}, config)
    assert "'nowhere' is not HOST:PORT" in refusal("router", "--node", "nowhere")


def test_an_unknown_architecture_is_named_at_start(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "novel", "architectures": ["NovelModel"]}))
    assert "does not know NovelModel" in refusal("up", "--model", tmp_path, "--port", reserve_port())


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on 127.0.0.1:{port}" in refusal("up", "--port", port)


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ({}, ["prefill-1", "decode-1"]),
        ({"workers": 2}, ["worker-1", "worker-2"]),
        ({"workers": 1, "decode": 1}, ["decode-1", "worker-1"]),
    ],
)
def test_workers_take_the_place_of_the_nodes_that_are_not_asked_for(flags, names):
    settings = load_settings(UpSettings, {"device": "cpu", **flags}, None)
    assert [child.name for child in plan_cluster(settings, None)] == ["router", *names]


def test_a_cluster_needs_nodes_for_both_duties():
    with pytest.raises(StartupError, match="without --workers"):
        plan_cluster(load_settings(UpSettings, {"prefill": 0}, None), None)
    with pytest.raises(StartupError, match="--duty needs --workers"):
        plan_cluster(load_settings(UpSettings, {"duty": "decode"}, None), None)


def test_the_manual_lists_every_flag():
    manual = (Path(__file__).parents[2] / "docs/operate/settings.md").read_text()
    flags = {flag(name) for name in UpSettings.model_fields | RouterSettings.model_fields}
    assert flags - set(re.findall(r"--[a-z-]+", manual)) == set()


def test_a_node_listens_beyond_loopback_only_with_a_secret_or_when_told():
    assert "--allow-insecure" in refusal("decode", "--host", "0.0.0.0", "--model", "")
    with pytest.raises(StartupError, match=r"--cluster-secret: .* 16") as caught:
        load_settings(UpSettings, {"cluster_secret": "hunter2"}, None)
    assert "hunter2" not in str(caught.value)
    flags = {"cluster_secret": "as an editor saves it\n", "media_networks": ["10.0.0.1/8", "::1"]}
    settings = load_settings(UpSettings, flags, None)
    assert (settings.cluster_secret, settings.media_networks) == ("as an editor saves it", "10.0.0.0/8,::1/128")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["serve", "a", "--max-modle-len=9"], "Did you mean --max-model-len?"),
        (["up", "--max_num_seqs", "9"], "Did you mean --max-num-seqs?"),
        (["up", "--limit-mm-per-prompt", "{}"], "Use --max-items"),
        (["up", "a/model"], "triptych serve MODEL"),
        (["serve", "a", "--model", "b"], "name the model once"),
        (["up", "--kv-cache-size", "8"], "Write 8GiB or 8MiB"),
        (["up", "--allowed-origins", "example.com"], "is not an origin"),
        (["up", "--allowed-local-media-path", "/no/such"], "is not a folder"),
        (["router", "--nod", "a:1"], "--node"),
    ],
)
def test_a_mistake_gets_advice_before_anything_starts(arguments, advice):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code and advice in result.output


def test_a_missing_extra_is_refused_with_a_command_that_installs_it():
    assert re.search(
        r"pip install 'nixl[<>=,.\d]+' 'vllm[<>=,.\d]+'", refusal("up", "--engine", "vllm", "--port", reserve_port())
    )


def test_vllms_names_and_values_work_in_a_file_and_a_near_miss_is_named(tmp_path):
    (config := tmp_path / "a.toml").write_text(
        'max-num-seqs = 7\nmax_model_len = "1.5k"\ndtype = "half"\nmax-body-size = "1KiB"'
    )
    settings = load_settings(UpSettings, {"device": "cpu"}, config)
    assert (settings.max_batch, settings.max_model_len, settings.dtype) == (7, 1500, "float16")
    assert "--max-body-size=1024B" in plan_cluster(settings, None)[0].arguments
    config.write_text("kv_cache_sise = 1")
    with pytest.raises(StartupError, match="did you mean kv_cache_size"):
        load_settings(UpSettings, {}, config)


def test_vllms_names_work_as_variables_and_a_near_miss_gets_a_warning(monkeypatch, capsys):
    variables = {"MAX_NUM_SEQS": "7", "MAX_MODEL_LENN": "9", "URL": "a", "SERVICE_HOST": "a", "PORT_8000_TCP": "a"}
    for name, value in variables.items():
        monkeypatch.setenv(f"TRIPTYCH_{name}", value)
    assert load_settings(UpSettings, {}, None).max_batch == 7
    warning = "warning: TRIPTYCH_MAX_MODEL_LENN has no effect. Did you mean TRIPTYCH_MAX_MODEL_LEN?\n"
    assert capsys.readouterr().err == warning


def test_help_begins_with_what_most_people_need():
    assert CliRunner().invoke(app, ["--version"]).output == f"triptych {release()}\n"
    first_screen = "\n".join(CliRunner().invoke(app, ["up", "-h"]).output.splitlines()[:40])
    assert all(each in first_screen for each in ("--model", "--served-model-name", "--port", "--api-key"))


def test_a_registrys_model_can_do_without_its_nodes_quantization(tmp_path):
    (config := tmp_path / "a.toml").write_text('[models.a]\nsource = "b"\nquantization = "none"')
    own = read_registry(config)["a"].revisions["default"].node_settings
    assert load_settings(UpSettings, {"quantization": "int8"} | own, None).quantization is None
