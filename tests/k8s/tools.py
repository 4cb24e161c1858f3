"""Kubernetes' own programs, which `make test-k8s` installs, and the manifests that they render."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools/bin"
OVERLAYS = sorted(path.name for path in (ROOT / "k8s/overlays").iterdir())
CHART = ROOT / "k8s/chart"


def components_for(overlay):
    return ["keda-pool" if overlay.endswith("-pool") else "keda", "monitoring", "shared-cache"]


def render(overlay, components=()):
    """Through a kustomization of the user's own, as the manual has it."""
    with tempfile.TemporaryDirectory() as folder:
        k8s = os.path.relpath(ROOT / "k8s", folder)
        own = {"resources": [f"{k8s}/overlays/{overlay}"], "components": [f"{k8s}/components/{c}" for c in components]}
        Path(folder, "kustomization.yaml").write_text(yaml.safe_dump({"namespace": "triptych", **own}))
        return list(yaml.safe_load_all(subprocess.check_output([TOOLS / "kubectl", "kustomize", folder])))


def chart_flags(overlay, has_components):
    """What asks the chart for the same as that overlay."""
    flags = [f"--set=layout={'pool' if overlay.endswith('-pool') else 'split'}"]
    flags += [f"--values={CHART}/values-gpu.yaml"] * overlay.startswith("gpu")
    parts = ["rdma"] * overlay.endswith("-rdma") + ["autoscaling", "monitoring", "sharedCache"] * has_components
    return flags + [f"--set={part}.enabled=true" for part in parts]


def render_chart(*flags, release="triptych"):
    command = [TOOLS / "helm", "template", release, CHART, "--namespace=triptych", "--kube-version=1.34", *flags]
    return [each for each in yaml.safe_load_all(subprocess.check_output(command)) if each]


def of_kind(objects, kind):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] == kind}


def selects(selector, labels):
    expressions = selector.get("matchExpressions", ())
    are_met = [
        (labels.get(e["key"]) in e["values"]) == {"In": True, "NotIn": False}[e["operator"]] for e in expressions
    ]
    return selector.get("matchLabels", {}).items() <= labels.items() and all(are_met)


def environment(objects, container, address, secret):
    """As the kubelet makes it."""
    values = {}
    for source in container["envFrom"]:
        values |= of_kind(objects, "ConfigMap")[source["configMapRef"]["name"]]["data"]
    for entry in container["env"]:
        match entry.get("valueFrom"):
            case None:
                values[entry["name"]] = entry["value"]
            case {"fieldRef": {"fieldPath": "status.podIP"}}:
                values[entry["name"]] = address
            case {"resourceFieldRef": {"resource": "requests.cpu"}}:
                values[entry["name"]] = container["resources"]["requests"]["cpu"]
            case {"secretKeyRef": {"name": "triptych", "key": key, **rest}}:
                values |= {entry["name"]: secret[key]} if key in secret or not rest.get("optional") else {}
            case other:
                raise AssertionError(f"no stand-in for {other}")
    return values


@contextmanager
def running(command, log):
    with log.open("a") as file, subprocess.Popen(list(map(str, command)), stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            process.kill()
