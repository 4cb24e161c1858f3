"""An event loop whose time jumps, and on which each callback belongs to a process that can be stopped."""

import asyncio
import contextvars
import heapq
import random
import selectors

_current = contextvars.ContextVar("process", default=None)


def current_process():
    return _current.get()


class Process:
    def __init__(self, name, seed):
        self.name = name
        self.rng = random.Random(f"{seed} {name}")
        self.held = None
        """Its due callbacks, while it is frozen or dead."""
        self.is_dead = False
        self.sockets = []
        self.context = contextvars.Context()
        self.context.run(_current.set, self)

    def freeze(self):
        self.held = self.held or []

    def thaw(self):
        held, self.held = self.held or [], None
        for handle in held:
            if not handle.cancelled():
                asyncio.get_running_loop().call_soon(handle._callback, *handle._args, context=handle._context)


class _Gated:
    """Mixed into asyncio's handles. A closure around each callback would be slow, and a cycle to collect."""

    __slots__ = ()

    def _run(self):
        process = self._context.get(_current)
        if process and process.held is not None:
            process.held.append(self)
        else:
            asyncio.Handle._run(self)


class _Handle(_Gated, asyncio.Handle):
    __slots__ = ()


class _Timer(_Gated, asyncio.TimerHandle):
    __slots__ = ()


class _Clock(selectors.SelectSelector):
    now_s = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "nothing will ever happen again"
        self.now_s += timeout
        return []


class Loop(asyncio.SelectorEventLoop):
    def __init__(self, step_s):
        """`step_s` draws, from a process's random numbers, how long work on another thread takes."""
        self._clock, self._step_s = _Clock(), step_s
        super().__init__(self._clock)

    def time(self):
        return self._clock.now_s

    def call_soon(self, callback, *arguments, context=None):
        self._ready.append(handle := _Handle(callback, arguments, self, context))
        return handle

    def call_at(self, when, callback, *arguments, context=None):
        heapq.heappush(self._scheduled, timer := _Timer(when, callback, arguments, self, context))
        timer._scheduled = True
        return timer

    def run_in_executor(self, executor, work, *arguments):
        """The work has its effect at the very end, when most may have changed around it."""
        future = self.create_future()

        def finish():
            if not future.cancelled():
                try:
                    future.set_result(work(*arguments))
                except Exception as error:
                    future.set_exception(error)

        self.call_later(self._step_s(current_process().rng) if executor else 0.001, finish)
        return future
