"""What a decode node tells its routers about the prompts that it computes itself, on either engine."""

from abc import abstractmethod
from collections.abc import Iterator

from msgspec.structs import replace

from common.node.server import NodeServer
from common.rpc.protocol import Admitted, Declined, Decoding, Role, SchedulerStats
from common.scheduling.tenant import by_priority


class DecodeNode(NodeServer):
    role = Role.DECODE

    @abstractmethod
    def sequences(self) -> Iterator[tuple[Decoding, int]]:
        """Each with the tokens of its prompt that this node has yet to compute."""

    def backlog(self) -> list[int]:
        return by_priority((work.tenant.priority, 1) for work, _ in self.sequences())

    def stats(self) -> SchedulerStats:
        tokens = by_priority((work.tenant.priority, count) for work, count in self.sequences() if count)
        return replace(super().stats(), prompt_profile=self.prompt_profiler.profile, prompt_backlog=tokens)

    def accept(self, attempt: int, cached_tokens: int) -> None:
        self.counters.update(local_prefills=1, tokens_cached=cached_tokens)
        if cached_tokens:
            self.timer.found_cached(attempt, tokens=cached_tokens)
        self.reply(Admitted(attempt, cached_tokens, b""))

    def decline(self, attempt: int) -> None:
        self.reply(Declined(attempt))
        self._end(attempt, "it goes to a prefill node")
