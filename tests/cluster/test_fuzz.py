"""Damaged messages to real nodes, while an honest client uses them. `FUZZ_ROUNDS` and `FUZZ_SEED` widen the search."""

import os
import random
import re
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import msgpack
import msgspec
import pytest

from common import wire
from common.identity import Features, piece_key
from common.rpc import protocol
from common.rpc.address import Address
from common.rpc.rooms import Ack, Ask, Fail, Part, Ticket, new_room
from common.scheduling.prefix import media_span
from common.scheduling.sampling_params import LogitBias, SamplingParams
from support import tiny
from support.media import picture, user
from support.mutation import mutated
from support.session import session

ROLES = ("encode", "prefill", "decode")
BIAS = LogitBias.of({7: 1.0})
SAMPLING = SamplingParams(
    max_tokens=4,
    temperature=0.5,
    top_p=0.9,
    top_k=5,
    min_p=0.01,
    seed=1,
    is_repeatable=True,
    presence_penalty=0.1,
    frequency_penalty=0.1,
    repetition_penalty=1.1,
    logit_bias=BIAS,
    stop_token_ids=frozenset([3]),
    allowed_tokens=(7, 8, 9),
    min_tokens=1,
    banned_early_tokens=(8,),
    bad_words=((7, 9),),
    logprobs=2,
)
TARGETS = ["offer", "features", "prefill", "inputs", "decode", "location", "start", "room", "local"]


class Rogue:
    """Plays a router's part in one request, with one of its messages changed."""

    def __init__(self, cluster, stack, patience_s):
        self.nodes = {role: cluster.node(role) for role in ROLES}
        self.links = {role: stack.enter_context(session(node)) for role, node in self.nodes.items()}
        self._changed = deque(maxlen=3)
        self.failures, self._attempt, self._patience_s = [], new_room() // 2, patience_s

    def play(self, rng, target, change):
        self._attempt += 1
        self._target, self._mutate, self._attempts = target, change, {self._attempt}
        attempt, model = self._attempt, self.links["prefill"].model
        piece, kv = (Ticket(*Address.parse(self.nodes[role]["address"]), new_room()) for role in ROLES[:2])
        self._ports = {piece.bootstrap_port, kv.bootstrap_port}
        tile = wire.Tensor("uint8", [3, tiny.TILE, tiny.TILE], rng.randbytes(3 * tiny.TILE**2))
        key, tokens = piece_key(model, wire.Modality.IMAGE, Features(tile)), [rng.randrange(9, 999) for _ in range(40)]
        handshake, image = msgspec.structs.asdict(piece), wire.Modality.IMAGE
        features = wire.EncodeRequest(request_id="r", items=[wire.MultimodalDataItem(image, feature=tile)], **handshake)
        place = wire.MultimodalDataItem(image, offsets=[(1, tiny.ROWS)], encode_handshake=handshake)
        positions = (
            wire.Tensor("int64", [3, 40], rng.randbytes(960)) if target == "inputs" and rng.random() < 0.2 else None
        )
        inputs = wire.MultimodalInputs([place], mrope_positions=positions)
        common = attempt, model, tokens, len(tokens), SAMPLING, 0
        self._send("encode", offer=protocol.Offer(attempt, model, key, tiny.ROWS, piece.bootstrap_room))
        self._send("encode", head=protocol.Features(attempt), features=features)
        self._send("prefill", prefill=protocol.Prefill(*common, [key], kv), inputs=inputs)
        room, spans = kv.bootstrap_room, [media_span(key, 1, 1 + tiny.ROWS, None)]
        if target == "local":
            self._send("decode", local=protocol.LocalPrefill(attempt + 2**40, *common[1:], [], 0, 0))
            self._gather("decode", self._patience_s)
        if target == "room":
            self._send("prefill", room=rng.choice([Ask(room), Ack(room), Fail(room, ""), Part(room, [0], True)]))
        replies = {type(reply): reply for reply in self._gather("prefill", self._patience_s)}
        if protocol.Handoff in replies and protocol.Failed not in replies:
            if location := replies[protocol.Handoff].kv_location:  # only vLLM has one
                self._ports.add(msgpack.unpackb(location)["remote_port"])
                location = self._change(location) if target == "location" else location
            self._send("decode", decode=protocol.Decode(*common, spans, 0, kv, location))
            self._send("decode", start=protocol.Start(attempt, 7))
            self._gather("decode", self._patience_s)
        for role, link in self.links.items():
            for each in self._attempts:
                link.send(protocol.Cancel(each))
            self._gather(role, patience_s=0)

    def _change(self, frame):
        frame = self._mutate(frame, self._ports)
        self._changed.append(msgpack.unpackb(frame, strict_map_key=False))
        return frame

    def _send(self, role, **messages):
        frames = []
        for name, message in messages.items():
            first, *rest = wire.encode(message)
            frames += [self._change(first) if name == self._target else first, *rest]
        try:
            self._attempts.add(getattr(protocol.read_message(frames[0]), "attempt", self._attempt))
        except wire.WireError:
            return  # it would only end the session
        self.links[role].send(*frames)

    def _gather(self, role, patience_s):
        """A changed message may rightly get no answer."""
        replies = []
        while reply := self.links[role].poll(patience_s):
            assert not isinstance(reply, protocol.Reset), f"{role} has ended, after {self._changed}"
            replies.append(reply)
            self.failures += [reply] if isinstance(reply, protocol.Failed) else []
            patience_s *= not isinstance(reply, protocol.Failed | protocol.Tokens)
        return replies


def under_attack(cluster, reference, plays, patience_s=0.15):
    """Returns the failures that the rogue was told of."""
    ids, logged, messages = [node["id"] for node in cluster.nodes()], len(cluster.log()), user(picture(60), "Honest")
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        rogue, answers = Rogue(cluster, stack, patience_s), []
        for play in plays:
            if not answers or answers[-1].done():
                answers.append(pool.submit(cluster.chat, messages, 16))
            rogue.play(*play)
    assert [node["id"] for node in cluster.nodes()] == ids
    assert len({tuple(answer.result()["choices"][0]["token_ids"]) for answer in answers}) == 1
    reference.check(answers[0].result(), messages, 16)
    log = cluster.log()[logged:]
    # vLLM tells of a read that it fails with a traceback, in the same record. No other may be there.
    rest = re.sub(r"vLLM: NIXL transfer failure: .*\nTraceback", "", log)
    assert "could not handle" not in log and "Traceback" not in rest, log
    return rogue.failures


def test_a_damaged_message_fails_only_its_own_request(cluster, reference):
    rng = random.Random(int(os.environ.get("FUZZ_SEED", 0)))
    plays = [(rng, target, lambda frame, kept: mutated(frame, rng, kept)) for target in TARGETS]
    failures = under_attack(cluster, reference, plays * int(os.environ.get("FUZZ_ROUNDS", 12)))
    assert len({failure.reason for failure in failures}) > 5


def setting(*path):
    *steps, last, value = path

    def change(frame, _):
        root = holder = msgpack.unpackb(frame, strict_map_key=False)
        for step in steps:
            holder = holder[step]
        holder[last] = value
        return msgpack.packb(root)

    return change


def check_refusal(cluster, reference, target, change, cause):
    failures = under_attack(cluster, reference, [(random.Random(cause), target, change)], patience_s=60)
    assert any(cause in failure.reason for failure in failures), failures


def test_media_outside_the_prompt_is_refused(cluster, reference):
    check_refusal(cluster, reference, "decode", setting(7, 0, 2, 99), "inside the prompt")


def test_a_message_cannot_send_a_node_to_a_name(cluster, reference):
    check_refusal(cluster, reference, "inputs", setting(0, 0, 9, "bootstrap_host", "localhost"), "IPv6 address")
    check_refusal(cluster, reference, "decode", setting(9, "bootstrap_host", "localhost"), "IPv6 address")


@pytest.mark.parametrize("engine", [pytest.param("vllm", marks=pytest.mark.vllm)], indirect=True)
@pytest.mark.parametrize(
    ("path", "cause"),
    [
        (("remote_block_ids", []), "not for a prompt"),
        (("remote_block_ids", [[1] * 9]), "not for a prompt"),
        (("tp_size", 0), "tp_size"),
    ],
)
def test_a_kv_location_that_would_crash_vllm_is_refused(cluster, reference, path, cause):
    check_refusal(cluster, reference, "location", setting(*path), cause)
