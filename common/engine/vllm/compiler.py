"""Compiles grammars in one of vLLM's ranks, which can only be asked between its steps."""

from concurrent.futures import Future, ThreadPoolExecutor

from common.engine.grammar import GrammarKey, Grammars


class BackgroundCompiler:
    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._thread = ThreadPoolExecutor(1, "grammars")
        self._begun: dict[GrammarKey, Future[object]] = {}

    def poll(self, wanted: list[GrammarKey]) -> list[bool]:
        """Which are ready. They are compiled one at a time, in this order."""
        keys = set(wanted)
        self._begun = {key: work for key, work in self._begun.items() if key in keys or not work.done()}
        following = next((key for key in wanted if key not in self._begun), None)
        if following and all(work.done() for work in self._begun.values()):
            self._begun[following] = self._thread.submit(self._grammars.compiled, following)
        return [key in self._begun and self._begun[key].done() for key in wanted]
