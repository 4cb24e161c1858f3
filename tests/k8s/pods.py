"""Runs a rendered Deployment's pod without a container runtime.

It gets its own address, processes and volumes, its user, and a read-only root that holds this checkout in place of the
image. A shared hosts file stands in for the cluster's DNS.
"""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from k8s.tools import ROOT, TOOLS, environment, of_kind, selects
from support import tiny

SECRET = {"cluster-secret": "known to the whole cluster", "api-key": "key", "admin-key": "admin"}
MODELS = "/models"
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl")


def tiny_models(objects, tiny_vlm, folder):
    """Fills the folder, and has these objects serve its `vlm`."""
    shutil.copytree(tiny_vlm, folder / "vlm")
    tiny.save_reciter(folder / "poet", ["I am ", "a poet"])
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)
    (settings,) = (each["data"] for name, each in of_kind(objects, "ConfigMap").items() if "settings" in name)
    settings |= {"TRIPTYCH_MODEL": f"{MODELS}/vlm", "TRIPTYCH_DTYPE": "float32"}
    return folder


class Namespace:
    """`models` is a folder that every pod sees as /models."""

    def __init__(self, objects, folder, models, stack):
        self.objects, self.folder, self.models, self.stack = objects, folder, models, stack
        self.pods = []
        (folder / "passwd").write_text("triptych:x:10001:10001::/tmp:/bin/sh\n")
        (folder / "host.conf").write_text("multi on\n")
        self.publish()

    def start(self, role, host):
        self.pods.append(pod := Pod(self, of_kind(self.objects, "Deployment")[f"triptych-{role}"], host))
        self.publish()
        return pod

    def remove(self, pod):
        self.pods.remove(pod)
        self.publish()

    def publish(self):
        lines = ["127.0.0.1 localhost\n"]
        for name, service in of_kind(self.objects, "Service").items():
            if service["spec"].get("clusterIP") == "None":
                assert service["spec"]["publishNotReadyAddresses"]
                selector = {"matchLabels": service["spec"]["selector"]}
                lines += [f"{pod.host.address} {name}\n" for pod in self.pods if selects(selector, pod.labels)]
        (self.folder / "hosts").write_text("".join(lines))


class Pod:
    def __init__(self, namespace, deployment, host):
        template = deployment["spec"]["template"]
        (self.container,), security = template["spec"]["containers"], template["spec"]["securityContext"]
        self.host, self.labels, self._namespace = host, template["metadata"]["labels"], namespace
        self.role, self.log = self.container["args"][0], namespace.folder / f"{host.address}.log"
        self.ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        assert (
            self.container["securityContext"]["readOnlyRootFilesystem"] and not template["spec"]["enableServiceLinks"]
        )
        box = [
            TOOLS / "bwrap",
            "--unshare-pid",
            "--die-with-parent",
            "--proc",
            "/proc",
            "--dev",
            "/dev",
            "--chdir",
            "/",
        ]
        volumes = {volume["name"]: volume for volume in template["spec"]["volumes"]}
        for mount in self.container["volumeMounts"]:
            box += ["--dir", Path(mount["mountPath"]).parent, *self._volume(volumes[mount["name"]]), mount["mountPath"]]
        image = {path: path for path in (*_SYSTEM, sys.base_prefix, sys.prefix, ROOT)} | {namespace.models: MODELS}
        image |= {namespace.folder / name: f"/etc/{name}" for name in ("hosts", "host.conf", "passwd")}
        for source, target in image.items():
            box += ["--dir", Path(target).parent, "--ro-bind-try", source, target]
        user = ["setpriv", f"--reuid={security['runAsUser']}", f"--regid={security['runAsGroup']}", "--clear-groups"]
        command = [*host.prefix, *box, "--remount-ro", "/", *user, Path(sys.executable).with_name("triptych")]
        variables = environment(namespace.objects, self.container, host.address, SECRET) | {"PATH": os.defpath}
        with self.log.open("a") as log:
            self.process = subprocess.Popen([*command, *self.container["args"]], env=variables, stdout=log, stderr=log)
        namespace.stack.enter_context(self.process)
        namespace.stack.callback(lambda: print(self.role, self.log.read_text()))
        namespace.stack.callback(self.process.kill)

    def url(self, port):
        return f"http://{self.host.address}:{self.ports[port]}"

    def passes(self, probe):
        assert self.process.poll() is None, self.log.read_text()
        spec = self.container[f"{probe}Probe"]
        with suppress(httpx.TransportError):
            url = self.url(spec["httpGet"]["port"]) + spec["httpGet"]["path"]
            return httpx.get(url, timeout=spec["timeoutSeconds"], trust_env=False).is_success

    def terminate(self):
        (first,) = psutil.Process(self.process.pid).children()
        first.children()[0].terminate()

    def _volume(self, volume):
        if "configMap" not in volume:
            return ["--perms", "1777", "--tmpfs"]
        (folder := self._namespace.folder / volume["name"]).mkdir(exist_ok=True)
        for name, text in of_kind(self._namespace.objects, "ConfigMap")[volume["configMap"]["name"]]["data"].items():
            if not (folder / name).exists():
                (folder / name).write_text(text)
        return ["--ro-bind", folder]
