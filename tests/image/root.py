"""Runs a Dockerfile's steps in a fresh Debian root, for hosts that have no container engine."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
# What the official Python image adds to Debian, apart from Python.
BASE_PACKAGES = "ca-certificates,netbase,libbz2-1.0,libexpat1,libffi8,liblzma5,libreadline8,libsqlite3-0,libssl3"
CERTIFICATES = "/etc/ssl/certs/host.pem"
# The mounts belong to a namespace of the command's own, so they end with it.
ENTER = 'mount --rbind /dev "$0/dev" && mount -t proc proc "$0/proc" && mount --rbind /sys "$0/sys" && exec "$@"'


def steps(target):
    """The instructions of a stage, after those of the stages that it starts from."""
    stages = {}
    for line in (REPOSITORY / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        verb, _, rest = line.partition(" ")
        if verb == "FROM":
            parent, _, name = rest.split()
            stage = stages[name] = list(stages.get(parent, []))
        elif stages and verb.isupper():
            stage.append((verb, rest))
    return stages[target]


class Root:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.user, self.entrypoint = "0", []
        self.environment = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root", "LANG": "C.UTF-8"}

    def bootstrap(self):
        """Stands in for the base image, with this Python in /usr/local. It needs a Python with a prefix of its own."""
        options = ["--variant=minbase", f"--include={BASE_PACKAGES}"]
        subprocess.run(["debootstrap", *options, "bookworm", self.folder], check=True, stdout=subprocess.DEVNULL)
        prefix, local = Path(sys.base_prefix), self.folder / "usr/local"
        for part in ("include", "lib"):
            unwanted = shutil.ignore_patterns("site-packages", "test")
            shutil.copytree(prefix / part, local / part, symlinks=True, ignore=unwanted, dirs_exist_ok=True)
        shutil.copy(prefix / "bin/python3", local / "bin/python3")
        (local / "bin/python").symlink_to("python3")
        shutil.copy("/etc/hosts", self.folder / "etc")
        shutil.copy("/etc/ssl/certs/ca-certificates.crt", f"{self.folder}{CERTIFICATES}")
        self.run("ldconfig && python -m ensurepip --default-pip")

    def build(self, target, without_arguments=()):
        arguments = {"SSL_CERT_FILE": CERTIFICATES, "PIP_CERT": CERTIFICATES}
        for verb, rest in steps(target):
            print(verb, rest, flush=True)
            if verb == "RUN":
                self.run(rest, **arguments)
            elif verb == "COPY":
                self._copy(*rest.split())
            elif verb == "ENV":
                self.environment |= dict(pair.split("=", 1) for pair in shlex.split(rest))
            elif verb == "ARG":
                name, _, value = rest.partition("=")
                arguments |= {} if name in without_arguments else {name: value}
            elif verb == "USER":
                self.user = rest
                self.environment["HOME"] = self.run(f"getent passwd {rest}", capture=True).split(":")[5]
            elif verb == "ENTRYPOINT":
                self.entrypoint = json.loads(rest)
            elif verb != "CMD":
                raise NotImplementedError(verb)

    def command(self, *words, **variables):
        environment = [f"{name}={value}" for name, value in (self.environment | variables).items()]
        chroot = ["chroot", f"--userspec={self.user}", self.folder, "env", "-i", *environment]
        return ["unshare", "--mount", "sh", "-c", ENTER, self.folder, *chroot, *words]

    def run(self, script, capture=False, **variables):
        command = self.command("sh", "-c", script, **variables)
        return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE if capture else None).stdout

    def _copy(self, source, destination):
        into = self.folder / destination.lstrip("/")
        into.mkdir(exist_ok=True)
        context = [line[1:] for line in (REPOSITORY / ".dockerignore").read_text().split() if line.startswith("!")]
        for name in context if source == "." else [source]:
            subprocess.run(["tar", "-C", into, "-x"], check=True, input=_archive(name))


def _archive(name):
    return subprocess.check_output(["tar", "-C", REPOSITORY, "-c", "--exclude=__pycache__", name])
