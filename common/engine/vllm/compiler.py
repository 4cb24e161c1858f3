"""Compiles grammars in one of vLLM's ranks, which can only be asked between its steps."""

from concurrent.futures import Future, ThreadPoolExecutor

from common.engine.grammar import GrammarKey, Grammars


class BackgroundCompiler:
    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._threads = ThreadPoolExecutor(2, "grammars")
        self._begun: dict[GrammarKey, Future[object]] = {}
        self._latest: dict[bool, Future[object]] = {}  # of the quick ones, and of the others

    def poll(self, wanted: list[GrammarKey]) -> list[bool]:
        """Which are ready. They are compiled in this order, a quick one and a slow one at a time."""
        keys = set(wanted)
        self._begun = {key: work for key, work in self._begun.items() if key in keys or not work.done()}
        for key in wanted:
            latest = self._latest.get(is_quick := self._grammars.is_quick(key))
            if key not in self._begun and (latest is None or latest.done()):
                self._latest[is_quick] = self._begun[key] = self._threads.submit(self._grammars.compiled, key)
        return [key in self._begun and self._begun[key].done() for key in wanted]
