"""Real clusters on loopback, started with the commands that users run."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import httpx
import msgspec
import psutil
import zmq

from common.rpc import protocol
from common.rpc.address import reserve_port
from common.rpc.peer_policy import PeerPolicy
from support.forked import ForkedCommand, fork_server
from support.telemetry import Scrape

HELD = ("running", "waiting", "rooms", "kv_blocks_used", "embedding_pages_used")
ALWAYS_HAND_OFF = ("--local-prefill-tokens", 0)
"""For tests that hold a request on prefill by freezing decode, or that count what each role does."""
PATIENT = PeerPolicy(silence_limit_s=300)
"""No test outlasts it, so one that freezes a node to hold work races no clock."""
_VLLM_PYTHON = os.environ.get("VLLM_PYTHON", Path(__file__).parents[2] / ".venv-vllm/bin/python")


def triptych(*arguments):
    """vLLM pins its own torch and transformers, so it has its own environment, which `make test-vllm` sets up."""
    return [_VLLM_PYTHON if "vllm" in arguments else sys.executable, "-m", "triptych", *map(str, arguments)]


def _server_for(engine):
    return fork_server(_VLLM_PYTHON if engine == "vllm" else sys.executable, engine)


def start_script(path, *arguments, log, variables):
    """A Python file in vLLM's environment."""
    return ForkedCommand(_server_for("vllm"), [path, *map(str, arguments)], str(log), {**os.environ, **variables})


def eventually(condition, timeout_s=60):
    """Wait for a true result. The timeout only keeps a failing test from hanging."""
    started_s = time.monotonic()
    while not (result := condition()):
        waited_s = time.monotonic() - started_s
        assert waited_s < timeout_s, "the condition never held"
        time.sleep(min(0.2, 0.01 + waited_s / 20))  # a long wait leaves the cores to what it waits for
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _has_stopped(pid):
    """After SIGSTOP, threads run on until the one that takes the signal has had a core."""
    with suppress(FileNotFoundError, ProcessLookupError):  # a thread has just ended
        states = [path.read_text().rpartition(") ")[2][0] for path in Path(f"/proc/{pid}/task").glob("*/stat")]
        return set(states) <= {"T", "Z"}


@contextmanager
def frozen(*nodes):
    for node in nodes:
        os.kill(node["pid"], signal.SIGSTOP)
    try:
        eventually(lambda: all(_has_stopped(node["pid"]) for node in nodes))
        yield
    finally:
        for node in nodes:
            with suppress(ProcessLookupError):
                os.kill(node["pid"], signal.SIGCONT)


class Cluster:
    def __init__(self, model, api_key=None, prints_log=True, engine="torch", hosts=None, patient=True, descriptors=0):
        """Its processes never give a frozen peer up, unless `patient` is false or their flags set a limit."""
        self._hosts, self._secret = hosts, None
        self._variables = {"TRIPTYCH_SILENCE_LIMIT_S": str(PATIENT.silence_limit_s)} if patient else {}
        self._variables |= {"TEST_DESCRIPTORS": str(descriptors)} if descriptors else {}
        if hosts:  # before the test enters one of them, where the servers would stay
            for each in {"torch", engine}:
                _server_for(each)
        self.engine = engine
        self.engine_flags = ["--engine", "vllm", "--enforce-eager"] if engine == "vllm" else []
        self._prints_log = prints_log
        self.model = str(model)
        self._model_flags = ["--model", self.model] if model else []
        self.port = reserve_port()
        self.url = f"http://127.0.0.1:{self.port}"
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        # Without `verify`, it loads no certificates.
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=200, trust_env=False, verify=False)
        self._api_key = api_key
        self.processes = []
        self._log = tempfile.NamedTemporaryFile("a+")  # noqa: SIM115

    @cached_property
    def openai(self):
        import openai  # late, so that the GPU's tests run without it

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self._api_key or "none", max_retries=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.terminate()
        for process in self.processes:
            process.wait(30)
        if self._prints_log:
            print(self.log())
        self._log.close()
        self.http.close()

    def start(self, command, *flags, forked=True, host=None, **options):
        """`forked=False` starts a new interpreter, which takes seconds longer. Then `options` are Popen's."""
        engine_flags = self.engine_flags if command in ("prefill", "decode", "worker", "device") else []
        arguments = [command, *self._model_flags, *map(str, flags), *engine_flags]
        engine = "vllm" if "vllm" in arguments else "torch"
        host = host or (self._hosts and self._hosts[command])
        if "--cluster-secret" in arguments:
            self._secret = arguments[arguments.index("--cluster-secret") + 1]
        self._run(arguments, engine, forked, host, **options)

    def up(self, *flags, forked=False, **options):
        """With `forked`, the launcher and each of its children skip the slow imports. Else `options` are Popen's."""
        arguments = ["up", *self._model_flags, "--port", *map(str, (self.port, *flags)), *self.engine_flags]
        self._run(arguments, self.engine, forked, **options)
        self.launcher = {"pid": self.processes[-1].pid}  # while it is `frozen`, a dead node stays dead
        self._wait(lambda: "is serving" in self.log())
        if forked:
            launcher = psutil.Process(self.launcher["pid"])
            commands = [child.cmdline() for child in launcher.children()]
            assert launcher.cmdline() in commands, "fork_server.py no longer forks the children"

    def start_roles(self, nodes, *flags):
        """Start each (role, *flags) with its own command, and a router in front of them."""
        addresses = []
        for role, *own in nodes:
            port = reserve_port()
            self.start(role, "--port", port, *own)
            addresses.append(f"127.0.0.1:{port}")
        self.start_router(addresses, *flags)

    def start_router(self, addresses, *flags):
        self.start("router", "--port", self.port, *(f"--node={address}" for address in addresses), *flags)
        self._wait(lambda: sum(n["state"] == "ready" and not n["host"] for n in self.nodes()) == len(addresses))

    def start_exact(self, *flags):
        """In float32 and small chunks, with a node of each role on each kind of kernels. `flags` are for decode."""
        common = ["--dtype", "float32", "--device", "cpu", "--threads", 1]
        native, torch = [*common, "--kernels", "native"], [*common, "--kernels", "torch"]
        nodes = [("encode", *native), ("encode", *torch, "--encode-batch", 3)]
        kinds = [native, torch] if self.engine == "torch" else [common]
        nodes += [("prefill", *kernels, "--chunk-tokens", 50) for kernels in kinds]
        self.start_roles(nodes + [("decode", *kernels, *flags) for kernels in kinds])

    @contextmanager
    def with_worker(self, *flags):
        """Another router, in front of this cluster's encoders and a new worker in float32."""
        with Cluster(self.model, engine=self.engine) as other:
            port = reserve_port()
            other.start("worker", "--port", port, "--dtype", "float32", "--device", "cpu", "--threads", 1, *flags)
            other.start_router([f"127.0.0.1:{port}", *(node["address"] for node in self.nodes("encode"))])
            yield other
            other.settle()

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def nodes(self, role=None):
        return [node for node in self.http.get("/v1/fleet").json()["nodes"] if role in (None, node["role"])]

    def node(self, role):
        (only,) = self.nodes(role)
        return only

    def count(self, role, counter):
        return sum(node["counters"].get(counter, 0) for node in self.nodes(role))

    def settle(self):
        """Assert that every pool becomes whole again, and wait until the router shows what the nodes say now."""

        def is_settled(node):
            status = self._ask_status(node)
            if not status or any(node[name] or getattr(status.load, name) for name in HELD):
                return False
            return (node["counters"], node["transports"]) == (status.counters, status.transports)

        eventually(lambda: all(map(is_settled, self.nodes())))

    def metric(self, name, **labels):
        return Scrape(self.http.get("/metrics")).total(name, **labels)

    def body(self, messages, max_tokens=16, **fields):
        defaults = {"model": self.model, "temperature": 0, "return_token_ids": True}
        return {**defaults, "messages": messages, "max_tokens": max_tokens, **fields}

    def post(self, *arguments, **fields):
        return self.http.post("/v1/chat/completions", json=self.body(*arguments, **fields))

    def chat(self, *arguments, **fields):
        response = self.post(*arguments, **fields)
        assert response.status_code == 200, response.text
        return response.json()

    def tokens(self, *arguments, **fields):
        return self.chat(*arguments, **fields)["choices"][0]["token_ids"]

    def chat_at_once(self, conversations, max_tokens, **fields):
        with ThreadPoolExecutor(len(conversations)) as pool:
            return list(pool.map(lambda messages: self.chat(messages, max_tokens, **fields), conversations))

    @contextmanager
    def stream(self, *arguments, **fields):
        body = self.body(*arguments, stream=True, **fields)
        with self.http.stream("POST", "/v1/chat/completions", json=body) as response:
            assert response.status_code == 200
            yield (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))

    @contextmanager
    def abandoned(self, *arguments, **fields):
        """A request whose client reads nothing, and hangs up at the end of the block."""
        body = json.dumps(self.body(*arguments, **fields)).encode()
        with socket.create_connection(("127.0.0.1", self.port)) as client:
            head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
            client.sendall(head.encode() + body)
            yield client

    def _run(self, arguments, engine, forked, host=None, env=os.environ, **options):
        environment = {**env, **self._variables}
        if forked:
            process = ForkedCommand(_server_for(engine), arguments, self._log.name, environment, host)
        else:
            command = (host.prefix if host else []) + triptych(*arguments)
            process = subprocess.Popen(command, stdout=self._log, stderr=self._log, env=environment, **options)
        self.processes.append(process)

    def _ask_status(self, node):
        """None if the node is gone. A new context, because an old one's threads are not on the host that we entered."""
        with zmq.Context() as context, context.socket(zmq.DEALER) as link:
            link.linger = 0
            PeerPolicy(self._secret).introduce(link)
            link.connect(f"tcp://{node['address']}")
            link.send(msgspec.msgpack.encode(protocol.Hello(watch=True)))
            return protocol.read_message(link.recv()) if link.poll(1000) else None

    def _wait(self, condition):
        def holds():
            assert all(process.poll() is None for process in self.processes), self.log()
            with suppress(httpx.TransportError):
                return condition()

        eventually(holds, timeout_s=280)
