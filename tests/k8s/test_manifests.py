"""Every overlay, before a real API server. It runs in a network namespace, with no kubelet behind it."""

import copy
import subprocess

import pytest
import typer
import yaml

from k8s.tools import (
    OVERLAYS,
    TOOLS,
    chart_flags,
    components_for,
    environment,
    of_kind,
    render,
    render_chart,
    running,
    selects,
)
from router.settings import RouterSettings
from support.cluster import eventually
from support.hosts import network
from triptych.cli import app
from triptych.options import load_settings
from triptych.settings import UpSettings

pytestmark = pytest.mark.k8s

CUSTOM_KINDS = {
    "ScaledObject": "keda.sh/v1alpha1",
    "PodMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
}


def definition(kind, api):
    """It takes any fields: the real ones come with KEDA and the Prometheus Operator."""
    (group, version), plural = api.split("/"), f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": versions,
        },
    }


@pytest.fixture(scope="module")
def apply(tmp_path_factory):
    folder = tmp_path_factory.mktemp("control-plane")
    (folder / "tokens").write_text("token,tester,tester,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True)
    server = [f"--cert-dir={folder}", f"--token-auth-file={folder}/tokens", "--etcd-servers=http://127.0.0.1:2379"]
    server += [f"--service-account-{kind}-file={folder}/key" for kind in ("key", "signing-key")]
    server += [
        "--service-account-issuer=tests",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--advertise-address=192.0.2.1",
    ]
    client = ["--server=https://127.0.0.1:6443", "--token=token", f"--certificate-authority={folder}/apiserver.crt"]
    client += [f"--cache-dir={folder}/cache", "--kubeconfig=/dev/null", "--tls-server-name=kubernetes"]

    def kubectl(*arguments, **options):
        return subprocess.run(
            [*prefix, TOOLS / "kubectl", *client, *arguments], capture_output=True, text=True, **options
        )

    def apply(objects):
        """Returns its objection, if any."""
        result = kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f-", input=yaml.safe_dump_all(objects))
        return result.stderr if result.returncode else None

    with (
        network("plane") as hosts,
        running([*(prefix := hosts["plane"].prefix), TOOLS / "etcd", f"--data-dir={folder}/etcd"], folder / "log"),
        running([*prefix, TOOLS / "kube-apiserver", *server], folder / "log"),
    ):
        eventually(lambda: kubectl("get", "--raw=/readyz").stdout == "ok", timeout_s=120)
        assert apply([definition(*each) for each in CUSTOM_KINDS.items()]) is None
        assert kubectl("wait", "--for=condition=Established", "crd", "--all").returncode == 0
        yield apply


@pytest.mark.parametrize("has_components", [False, True], ids=["alone", "with-components"])
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_server_takes_it_at_the_restricted_level(apply, overlay, has_components):
    objects = render(overlay, components_for(overlay) if has_components else [])
    assert (
        of_kind(objects, "Namespace")["triptych"]["metadata"]["labels"]["pod-security.kubernetes.io/warn"]
        == "restricted"
    )
    assert apply(objects) is None


@pytest.mark.parametrize("overlay", ["cpu-pool", "gpu-rdma"])
def test_the_server_takes_the_chart_at_the_restricted_level(apply, overlay):
    objects = render_chart(*chart_flags(overlay, has_components=True), release="eyes")
    for each in objects:
        each["metadata"]["namespace"] = "triptych"
    assert apply([*of_kind(render("cpu"), "Namespace").values(), *objects]) is None


@pytest.mark.parametrize(
    ("change", "objection"),
    [
        ({"securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}}, "restricted:latest"),
        ({"agrs": []}, "unknown field"),
    ],
)
def test_the_server_does_refuse(apply, change, objection):
    objects = render("cpu")
    deployment = copy.deepcopy(of_kind(objects, "Deployment")["triptych-decode"])
    deployment["spec"]["template"]["spec"]["containers"][0] |= change
    assert objection in apply([*of_kind(objects, "Namespace").values(), deployment])


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_command_takes_its_arguments_and_variables(overlay, monkeypatch):
    objects, secret = render(overlay), {"cluster-secret": "sixteen characters", "api-key": "a", "admin-key": "b"}
    for deployment in of_kind(objects, "Deployment").values():
        (container,) = deployment["spec"]["template"]["spec"]["containers"]
        role, *arguments = container["args"]
        context = typer.main.get_command(app).commands[role].make_context(role, arguments)
        variables = environment(objects, container, "192.0.2.1", secret)
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            settings = load_settings(
                UpSettings,
                {k: v for k, v in context.params.items() if k not in ("node", "config", "encode_port")},
                None,
            )
        named = {name.removeprefix("TRIPTYCH_").lower() for name in variables if name.startswith("TRIPTYCH_")}
        assert not context.args and named <= UpSettings.model_fields.keys() | RouterSettings.model_fields.keys()
        ports = {port["containerPort"] for port in container["ports"]}
        encoders = {context.params["encode_port"], settings.metrics_port + 1} if role == "device" else set()
        assert ports == {settings.port, settings.metrics_port, *encoders}
        pause_s = container.get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0)
        drain_s = settings.drain_timeout_s if role == "router" else settings.handover_after_s
        assert deployment["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] > pause_s + drain_s


@pytest.mark.parametrize("overlay", ["cpu", "cpu-pool"])
def test_the_policies_open_only_the_api_to_strangers(overlay):
    objects = render(overlay, components_for(overlay))
    pods = {
        name.removeprefix("triptych-"): each["spec"]["template"]
        for name, each in of_kind(objects, "Deployment").items()
    }

    def open_ports(role, namespace, labels):
        policies = [each["spec"] for each in of_kind(objects, "NetworkPolicy").values()]
        policies = [each for each in policies if selects(each["podSelector"], pods[role]["metadata"]["labels"])]

        def admits(peer):
            if "namespaceSelector" in peer:
                return selects(peer["namespaceSelector"], {"kubernetes.io/metadata.name": namespace})
            return namespace == "triptych" and selects(peer["podSelector"], labels)

        rules = [rule for each in policies for rule in each["ingress"]] if policies else [{}]
        rules = [rule for rule in rules if "from" not in rule or any(map(admits, rule["from"]))]
        return {port["port"] for rule in rules for port in rule.get("ports", [{"port": "any"}])}

    for role in pods:
        public = {"http"} if role == "router" else set()
        assert (
            open_ports(role, "triptych", {})
            == open_ports(role, "other", pods["router"]["metadata"]["labels"])
            == public
        )
        assert open_ports(role, "monitoring", {}) == public | {"metrics", "encode-metrics"}
        assert all(
            open_ports(role, "triptych", pod["metadata"]["labels"]) == (public or {"any"}) for pod in pods.values()
        )


@pytest.mark.parametrize("overlay", ["cpu", "cpu-pool"])
def test_each_role_has_its_budget_and_each_node_role_its_scaler(overlay):
    objects = render(overlay, components_for(overlay))
    pods = {
        name: each["spec"]["template"]["metadata"]["labels"] for name, each in of_kind(objects, "Deployment").items()
    }
    budgets = [each["spec"]["selector"] for each in of_kind(objects, "PodDisruptionBudget").values()]
    assert sorted([name for name in pods if selects(each, pods[name])] for each in budgets) == [
        [n] for n in sorted(pods)
    ]
    scaled = [each["spec"]["scaleTargetRef"]["name"] for each in of_kind(objects, "ScaledObject").values()]
    assert sorted(scaled) == [
        name for name, each in sorted(of_kind(objects, "Deployment").items()) if "replicas" not in each["spec"]
    ]
