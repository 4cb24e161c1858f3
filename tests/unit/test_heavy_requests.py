"""Requests whose every step is costly: they take longer themselves, and leave the others' steps short."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from common.engine.grammar import GrammarKey
from common.engine.torch.engine import _prepare_masks
from common.engine.vllm.compiler import BackgroundCompiler
from common.scheduling.sampling_params import SamplingParams
from common.scheduling.step_profile import concurrent_choices
from common.scheduling.tenant import DEFAULT_TENANT
from router.deadlines.admission import AdmissionController
from router.deadlines.policy import Reservation
from router.generation.choices import Choice, Choices
from router.generation.output import Output, Reading
from router.generation.retry_loop import Answer
from router.request import ChatRequest, Prompt, Qos
from simulation import model
from simulation.loop import current_process
from simulation.world import World
from support.cluster import eventually


@pytest.mark.parametrize(
    ("profile", "expected"),
    [([], 128), ([(1, 0.005), (256, 0.02)], 128), ([(1, 0.01), (8, 0.03)], 26), ([(1, 0.3), (8, 0.4)], 8)],
    ids=["unmeasured", "a GPU", "a CPU", "a slow CPU"],
)
def test_as_many_choices_run_at_once_as_keep_a_step_short(profile, expected):
    assert concurrent_choices(profile, 128) == expected
    assert concurrent_choices(profile, 3) == 3


def test_choices_beyond_what_a_step_allows_wait_in_the_router():
    async def ask():
        router, qos = current_process(), Qos(DEFAULT_TENANT, None)
        group = await router.fleet.wait_for_group(model.MODEL, needs_encoder=False)
        request, sampling = ChatRequest(qos, "", [], 20, {}, n=100), SamplingParams(20)
        outputs = (Output(n, request, sampling, reading, []) for n in range(100))
        each = [
            Choice(n, Answer(prompt, n), sampling, Reservation(qos.tenant, None, 0, 0, 0), output)
            for n, output in enumerate(outputs)
        ]
        choices = Choices(request, chat_model, router.generator, each, group.concurrent_choices(100))
        most = 0
        async for _ in choices.steps():
            most = max(most, len(world.processes["worker-0"].server._requests))
        assert [choice.answer.token_ids for choice in each] == [model.answer(prompt, 20)] * 100
        return most

    async def scenario():
        await asyncio.sleep(1)
        return await world.spawn("router-0", ask())

    prompt = Prompt(model.MODEL, [1] * 8, [])
    reading = Reading(SimpleNamespace(decode=lambda tokens, **_: "a" * len(tokens)), frozenset())
    chat_model = SimpleNamespace(admission=AdmissionController())
    world = World(0, [0, 0, 0], ["both"], kv_cache_size=400)
    assert world.run(scenario()) == 80


def test_slow_grammars_take_turns_and_a_quick_one_is_in_every_step():
    class Grammar:
        def __init__(self, takes_s):
            self.takes_s = self.cost_s = takes_s

        def allowed(self, _):
            self.cost_s = self.takes_s

    def span(takes_s):
        return SimpleNamespace(tokens=[], sampler=SimpleNamespace(constraint=Grammar(takes_s), prompt_tokens=0))

    spans = {"quick": span(1e-6), **{number: span(0.03) for number in range(6)}}
    steps = [spans.keys() - _prepare_masks(spans) for _ in range(6)]
    assert all("quick" in step and len(step) == 3 for step in steps)
    assert set().union(*steps) == spans.keys()


def test_a_quick_grammar_does_not_wait_for_a_slow_one_to_compile():
    slow, later, quick = (GrammarKey(name, b"") for name in ("slow", "later", "quick"))
    ends = {slow: threading.Event(), later: threading.Event()}
    grammars = SimpleNamespace(is_quick=quick.__eq__, compiled=lambda key: key in ends and ends[key].wait(60))
    compiler = BackgroundCompiler(grammars)
    ends[later].set()
    eventually(lambda: compiler.poll([slow, later, quick]) == [False, False, True])
    ends[slow].set()
    eventually(lambda: all(compiler.poll([slow, later])))
