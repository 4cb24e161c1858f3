"""Stand-ins for hosts: network, mount and IPC namespaces, joined by a bridge. They need root."""

import ctypes
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

_NETWORK_NAMESPACE = 0x40000000


class Host:
    """It has its own /dev/shm, and lasts as long as a process that waits for the end of its input."""

    def __init__(self, stack, address):
        script = "mount -t tmpfs shm /dev/shm; mount -t sysfs sys /sys; ip link set lo up; echo; cat"
        command = ["unshare", "--net", "--mount", "--ipc", "sh", "-ec", script]
        holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        holder.stdout.readline()
        self.pid, self.address, self.switch = holder.pid, address, None
        self.prefix = ["nsenter", f"--target={holder.pid}", "--net", "--mount", "--ipc"]

    def ip(self, *commands):
        subprocess.run([*self.prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def segments(self):
        return list(Path(f"/proc/{self.pid}/root/dev/shm").glob("triptych*"))

    def received_bytes(self):
        (line,) = (line for line in Path(f"/proc/{self.pid}/net/dev").read_text().splitlines() if "eth0:" in line)
        return int(line.split()[1])

    @contextmanager
    def entered(self):
        """Sockets that this thread opens in the block are this host's."""
        setns = ctypes.CDLL(None).setns
        with Path("/proc/thread-self/ns/net").open() as home, Path(f"/proc/{self.pid}/ns/net").open() as here:
            assert setns(here.fileno(), _NETWORK_NAMESPACE) == 0
            try:
                yield
            finally:
                assert setns(home.fileno(), _NETWORK_NAMESPACE) == 0


def can_make_hosts():
    probe = "unshare --net --mount --ipc ip link add hub type bridge"
    return subprocess.run(probe, shell=True, capture_output=True).returncode == 0


@contextmanager
def network(*names):
    """A host for each name. They reach each other and nothing else."""
    with ExitStack() as stack:
        switch = Host(stack, None)
        switch.ip("link add hub type bridge", "link set hub up")
        hosts = {name: Host(stack, f"192.0.2.{index}") for index, name in enumerate(names, start=1)}
        for name, host in hosts.items():
            switch.ip(f"link add {name} type veth peer name eth0 netns {host.pid}", f"link set {name} master hub up")
            host.switch = switch
            host.ip(f"address add {host.address}/24 dev eth0", "link set eth0 up")
        yield hosts
