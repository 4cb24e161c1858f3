"""The Helm chart gives what the Kustomize overlays do, and refuses values that make no sense."""

import json
import re
import subprocess

import pytest

from k8s.tools import CHART, OVERLAYS, TOOLS, chart_flags, components_for, of_kind, render, render_chart
from triptych.flag_names import GROUP_OF, VLLM_NAMES

pytestmark = pytest.mark.k8s


def comparable(objects):
    """Without what only tells two releases apart, or makes pods restart. Named things may come in any order."""

    def plain(value):
        if isinstance(value, dict):
            skipped = ("app.kubernetes.io/instance", "annotations", "namespace", "models.toml")
            return {key: plain(each) for key, each in value.items() if key not in skipped}
        if isinstance(value, list):
            return sorted(map(plain, value), key=lambda each: json.dumps(each, sort_keys=True))
        if isinstance(value, str):
            value = value.replace('job="triptych/triptych"', 'namespace="triptych"')
            return re.sub(r"^(triptych-(settings|router))-\w{10}$", r"\1", value)
        return value

    return {
        (each["kind"], each["metadata"]["name"]): each for each in map(plain, objects) if each["kind"] != "Namespace"
    }


@pytest.mark.parametrize("has_components", [False, True], ids=["alone", "with-components"])
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_it_agrees_with_the_overlay(overlay, has_components):
    ours = comparable(render_chart(*chart_flags(overlay, has_components)))
    theirs = comparable(render(overlay, components_for(overlay) if has_components else []))
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert ours[name] == theirs[name]


def test_settings_become_variables_and_restart_only_the_pods_that_read_them():
    def checksums(*flags):
        deployments = of_kind(render_chart(*flags, release="eyes"), "Deployment")
        return {name: each["spec"]["template"]["metadata"]["annotations"] for name, each in deployments.items()}

    settings = {"max-model-len": 1048576, "trust-remote-code": True, "allowed-origins": ["https://a.example", "*"]}
    settings |= {"served-model-name": 'a: "b" #c', "target-gap-s": 0.1}
    data = of_kind(render_chart(f"--set-json=settings={json.dumps(settings)}"), "ConfigMap")["triptych-settings"][
        "data"
    ]
    expected = ["1048576", "true", "https://a.example,*", 'a: "b" #c', "0.1"]
    assert [data[f"TRIPTYCH_{name.upper().replace('-', '_')}"] for name in settings] == expected
    before, after = checksums(), checksums("--set=router.settings.max-items=3", "--set=registry=# none")
    assert [name for name in before if before[name] != after[name]] == ["eyes-router"]
    assert all(before[name] != each for name, each in checksums("--set=model=other").items())


def test_the_schema_names_every_setting():
    schema = json.loads((CHART / "values.schema.json").read_text())
    named = {name.replace("-", "_") for name in schema["definitions"]["settings"]["propertyNames"]["enum"]}
    assert named == {*GROUP_OF, *VLLM_NAMES} - {"config"}


def test_every_pod_gets_the_extra_volumes_and_variables():
    volume, mount = {"name": "own", "secret": {"secretName": "a"}}, {"name": "own", "mountPath": "/own"}
    variable = {"name": "HTTPS_PROXY", "value": 'a: "b"'}
    extras = {"extraVolumes": volume, "extraVolumeMounts": mount, "extraEnv": variable}
    objects = render_chart(*(f"--set-json={name}={json.dumps([each])}" for name, each in extras.items()))
    pods = [each["spec"]["template"]["spec"] for each in of_kind(objects, "Deployment").values()]
    assert len(pods) == 2
    for pod in pods:
        (container,) = pod["containers"]
        assert volume in pod["volumes"] and mount in container["volumeMounts"] and variable in container["env"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("layuot=pool", "layuot"),
        ("layout=mixed", "layout"),
        ("settings.max-model-lenn=9", "max-model-lenn"),
        ("nodes.resources.limit.memory=1Gi", "limit"),
        ("settings.api-key=a", "belongs in the Secret"),
        ("settings.port=1", "sets port itself"),
        ("nodes.replicas.decode=2", "the layout pool has no decode"),
        ("autoscaling.enabled=true", "needs monitoring"),
    ],
)
def test_bad_values_are_refused(values, cause):
    result = subprocess.run(
        [TOOLS / "helm", "template", CHART, "--kube-version=1.34", "--set", values], capture_output=True, text=True
    )
    assert result.returncode and cause in result.stderr
