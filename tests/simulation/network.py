"""What ZMQ over TCP promises and no more: order within a connection, until that breaks and loses what it held."""

import asyncio
import contextvars
import random
from collections import Counter, deque

from simulation.loop import current_process

_RETRY_S = 0.1


class Network:
    def __init__(self, seed, delay_s):
        self.seed, self.delay_s = seed, delay_s
        self.listeners = {}
        self.connections = {}
        self.cuts = Counter()
        """By pair of names. Their messages wait, as TCP makes them."""
        self.dialled = Counter()
        self.messages = 0
        self.kernel = contextvars.Context()

    def later(self, delay_s, callback):
        asyncio.get_running_loop().call_later(delay_s, callback, context=self.kernel)

    def is_cut(self, *processes):
        return self.cuts[frozenset(process.name for process in processes)] > 0


class Socket:
    """Stands for both a ZMQ socket and its `Channel`."""

    def __init__(self, network):
        self.network, self.process = network, current_process()
        self.process.sockets.append(self)
        self.on_frames = self.monitor = self.connection = self.endpoint = None
        self.peers = {}
        self.closed = False

    def opened(self, on_frames):
        self.on_frames = on_frames
        return self

    def bind(self, endpoint):
        self.endpoint, self.network.listeners[endpoint] = endpoint, self

    def connect(self, endpoint):
        self.connection = _Connection(self, endpoint)

    def get_monitor_socket(self, _):
        self.monitor = Socket(self.network)
        return self.monitor

    def disable_monitor(self):
        self.monitor.close()

    def send(self, frames):
        if self.closed or not (self.connection or frames[0] in self.peers):
            return False
        if self.connection:
            self.connection.up.put(frames)
        else:
            self.peers[frames[0]].down.put(frames[1:])
        return True

    def close(self):
        if not self.closed:
            self.closed = True
            self.network.listeners.pop(self.endpoint, None)
            for connection in [self.connection] if self.connection else list(self.peers.values()):
                connection.reset()

    def deliver(self, frames):
        def read():
            if not self.closed:
                self.on_frames(views)

        views = [memoryview(bytes(frame)) for frame in frames]  # only now: large frames are sent without a copy
        asyncio.get_running_loop().call_soon(read, context=self.process.context.copy())


class _Connection:
    def __init__(self, dealer, endpoint):
        self.network, self.dealer, self.listener, self._endpoint = dealer.network, dealer, None, endpoint
        self.network.dialled[dealer.process.name, endpoint] += 1
        self.name = f"{dealer.process.name} {endpoint} {self.network.dialled[dealer.process.name, endpoint]}".encode()
        self.rng = random.Random(f"{self.network.seed} {self.name}")
        self.up, self.down = _Pipe(self, self._to_listener), _Pipe(self, self._to_dealer)
        self._is_reset = False

    def is_open(self):
        listener = self.network.listeners.get(self._endpoint)
        if listener and not (
            self.listener or self._is_reset or self.network.is_cut(self.dealer.process, listener.process)
        ):
            self.listener, listener.peers[self.name], self.network.connections[self.name] = listener, self, self
        return self.listener and not self.network.is_cut(self.dealer.process, self.listener.process)

    def reset(self):
        """Each end gets some first part of what was on its way, and then learns of the end."""
        if not self._is_reset:
            self._is_reset = True
            self.network.connections.pop(self.name, None)
            for pipe in (self.up, self.down):
                pipe.end(self.rng.randint(0, len(pipe.queue)) if self.listener else None)

    def _to_listener(self, frames):
        if frames is None:
            del self.listener.peers[self.name]
        else:
            self.listener.deliver([self.name, *frames])

    def _to_dealer(self, frames):
        (self.dealer if frames else self.dealer.monitor).deliver(frames or [])


class _Pipe:
    def __init__(self, connection, deliver):
        self.queue = deque()
        self._connection, self._deliver, self._network = connection, deliver, connection.network
        self._is_due = self._has_ended = False

    def put(self, frames):
        if not self._has_ended:
            self.queue.append(frames)
            self._schedule(self._network.delay_s(self._connection.rng))

    def end(self, kept):
        self.queue = deque(list(self.queue)[: kept or 0])
        if kept is not None:
            self.put(None)
        self._has_ended = True

    def _schedule(self, delay_s):
        if self.queue and not self._is_due:
            self._is_due = True
            self._network.later(delay_s, self._flow)

    def _flow(self):
        self._is_due = False
        if not self._connection.is_open():
            return self._schedule(_RETRY_S)
        for _ in range(self._connection.rng.randint(min(len(self.queue), 1 + len(self.queue) // 2), len(self.queue))):
            self._network.messages += 1
            self._deliver(self.queue.popleft())
        return self._schedule(self._network.delay_s(self._connection.rng))
