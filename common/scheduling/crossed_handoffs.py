"""Ends the one deadlock that a change of duties can cause.

KV moves in one direction between duties. But when two workers swap theirs, each may have a pool full of prompts that
it has computed for the other. Then the younger requests give way, so the oldest of all always goes on.
"""

from collections.abc import Collection

from common.scheduling.sequence import Sequence

PATIENCE_S = 1


def in_the_way(incoming: Sequence, outgoing: Collection[Sequence], admitted: Collection[Sequence]) -> list[Sequence]:
    """Those of a worker's `outgoing` hand-offs that must be preempted, for one that has long waited for its blocks."""
    if any(each.is_streaming for each in admitted):  # it will end, and free some
        return []
    return [each for each in outgoing if (each.arrival_ns, each.attempt) > (incoming.arrival_ns, incoming.attempt)]
