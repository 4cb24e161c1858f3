"""Checks at every step of every language node that waiting work stalls nobody."""

from common.engine.torch.engine import TorchEngine
from common.engine.torch.scheduler import Scheduler
from common.scheduling.blocks import blocks_for
from common.scheduling.duty import Duty
from common.scheduling.tenant import Priority


class StallCheck:
    def __init__(self, errors):
        self.checked_tokens = 0
        self._errors = errors
        self._due = {}  # by scheduler

    def replacements(self):
        step, plan = TorchEngine.step, Scheduler.plan

        def checked_step(engine, limits):
            self._due[engine._scheduler] = _streams_with_room(engine._scheduler)
            return step(engine, limits)

        def checked_plan(scheduler, *limits):
            chunks = plan(scheduler, *limits)
            self._check(scheduler, {chunk.sequence for chunk in chunks})
            return chunks

        return {
            "common.engine.torch.engine.TorchEngine.step": checked_step,
            "common.engine.torch.scheduler.Scheduler.plan": checked_plan,
        }

    def _check(self, scheduler, planned):
        self.checked_tokens += len(self._due[scheduler])
        if not planned.issuperset(self._due[scheduler]):
            self._errors.append("a stream with room to grow got no token")
        taking_kv = {each.attempt for each in scheduler.running if each.duty is Duty.DECODE and not each.is_streaming}
        prompts = (each for other in self._due for each in (*other.running, *other.parked)) if taking_kv else ()
        if any(each.attempt in taking_kv and each.awaits_encoder for each in prompts):
            self._errors.append("a prompt holds blocks on decode while it waits for an encoder")
        if any(each.awaits_encoder and not each.computable for each in scheduler.running):
            self._errors.append("a prompt holds blocks while it waits for an encoder")


def _streams_with_room(scheduler):
    """Only other streams, and more urgent work that is ready, may take a stream's room."""
    running, total = list(scheduler.running), scheduler.pool.total
    answering = [each for each in running if each.is_streaming]
    interactive = [each for each in answering if each.priority is Priority.INTERACTIVE]
    must_take_turns = sum(blocks_for(each.final_length) for each in interactive) > total
    is_urgent_waiting = any(each.priority is Priority.INTERACTIVE for each in scheduler.queue.waiting)

    def has_room(stream):
        if stream.priority is Priority.BACKGROUND and is_urgent_waiting:
            return False
        if stream.priority is Priority.INTERACTIVE and stream.needs_block and must_take_turns:
            return False
        ready = (each for each in running if each.computable or not each.awaits_encoder)
        rivals = [each for each in ready if each.is_streaming or each.priority > stream.priority]
        held = {block for each in rivals for block in each.blocks}
        return len(held) + sum(each.can_stream and each.needs_block for each in rivals) <= total

    return [each for each in answering if each.can_stream and has_room(each)]
