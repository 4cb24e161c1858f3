"""An event loop whose time jumps, and on which each callback belongs to a process that can be stopped."""

import asyncio
import contextvars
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
        for handle, context, callback, arguments in held:
            if not handle.cancelled():
                asyncio.get_running_loop().call_soon(callback, *arguments, context=context)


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
        return self._gated(super().call_soon, callback, arguments, context)

    def call_at(self, when, callback, *arguments, context=None):
        call_at = super().call_at
        return self._gated(lambda run, context: call_at(when, run, context=context), callback, arguments, context)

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

    def _gated(self, schedule, callback, arguments, context):
        context = contextvars.copy_context() if context is None else context
        process = context.get(_current)

        def run():
            if process and process.held is not None:
                process.held.append((handle, context, callback, arguments))
            else:
                callback(*arguments)

        handle = schedule(run, context=context)
        return handle
