"""A producer and its consumers, joined by in-order queues in memory."""

import random
from collections import deque

import pytest

from common.rpc.rooms import Ack, Ask, Transport
from common.transfer.consumer import Consumer
from common.transfer.producer import Producer
from common.transfer.transports import choose_transport

ROOM = 7


class World:
    def __init__(self, consumers, max_rooms=100):
        self.peers = [bytes([i]) for i in range(consumers)]
        self.up = {peer: deque() for peer in self.peers}
        self.down = {peer: deque() for peer in self.peers}
        self.memory = ["a", "b", "c"]
        self.copies = {peer: [] for peer in self.peers}
        self.landing = {peer: deque() for peer in self.peers}
        self.results = {name: [] for name in ["producer", *self.peers]}
        self.producer = Producer(lambda peer, message: self.down[peer].append(message), self._closed, max_rooms)
        self.consumers = {
            peer: Consumer(self.up[peer].append, lambda _, failure, peer=peer: self.results[peer].append(failure))
            for peer in self.peers
        }

    def _closed(self, _, failure):
        self.results["producer"].append(failure)
        self.memory = ["reused"] * 3

    def deliveries(self):
        def to_consumer(peer):
            def copy(part, _):
                self.landing[peer].append(part.pages)
                return False

            self.consumers[peer].receive(self.down[peer].popleft(), copy)

        def land(peer):
            self.copies[peer] += [self.memory[page] for page in self.landing[peer].popleft()]
            self.consumers[peer].landed(ROOM)

        return [
            *(lambda p=p: self.producer.receive(p, self.up[p].popleft()) for p in self.peers if self.up[p]),
            *(lambda p=p: to_consumer(p) for p in self.peers if self.down[p]),
            *(lambda p=p: land(p) for p in self.peers if self.landing[p]),
        ]

    def run(self):
        while pending := self.deliveries():
            pending[0]()


@pytest.mark.parametrize("seed", range(10))
def test_every_side_ends_once_and_success_means_a_true_copy(seed):
    rng = random.Random(seed)
    for _ in range(200):
        world = World(rng.randint(1, 3))
        producer, victim = world.producer, rng.choice(world.peers)
        skipped = {peer: rng.randrange(4) for peer in world.peers}
        scripts = [
            [
                lambda p=producer, w=world: p.open(ROOM, len(w.peers)),
                lambda p=producer: p.offer(ROOM, [0, 1], last=False),
                lambda p=producer: p.offer(ROOM, [2], last=True),
            ],
            *([lambda c=world.consumers[p], n=n: c.ask(Ask(ROOM, skipped=n), 3 - n)] for p, n in skipped.items()),
        ]
        fault = rng.choice([None, "abort", "leave"])
        if fault == "abort":
            scripts.append([lambda p=producer: p.abort(ROOM, "cancelled")])
        elif fault == "leave":
            scripts[1 + victim[0]].append(lambda c=world.consumers[victim]: c.leave(ROOM, "cancelled"))
        while actions := [*world.deliveries(), *(lambda s=s: s.pop(0)() for s in scripts if s)]:
            rng.choice(actions)()

        assert len(producer) == 0 and not any(map(len, world.consumers.values()))
        assert all(result in ([None], ["cancelled"] if fault else [None]) for result in world.results.values())
        assert all(world.copies[p] == ["a", "b", "c"][n:] for p, n in skipped.items() if world.results[p] == [None])


def opened(consumers, expected=1, pages=3):
    world = World(consumers)
    world.producer.open(ROOM, expected)
    world.producer.offer(ROOM, [0, 1, 2], last=True)
    for consumer in world.consumers.values():
        consumer.ask(Ask(ROOM), pages)
    return world


def test_a_room_serves_only_its_expected_consumers_and_only_once():
    world = opened(2)
    world.run()
    world.consumers[b"\0"].ask(Ask(ROOM), 3)
    world.run()
    assert world.results[b"\1"] == ["the room has all its consumers"]
    assert world.results[b"\0"] == [None, "the room was used already"]


@pytest.mark.parametrize("pages", [2, 4])
def test_a_wrong_size_fails_both_sides(pages):
    world = opened(1, pages=pages)
    world.run()
    assert world.results["producer"] == world.results[b"\0"] == [f"expected {pages} pages, but the producer has 3"]


def test_a_lost_consumer_fails_the_others():
    world = opened(2, expected=2)
    for peer in world.peers:
        world.producer.receive(peer, world.up[peer].popleft())
    world.producer.peer_lost(b"\0")
    world.run()
    assert world.results["producer"] == world.results[b"\1"] == ["the consumer was lost"]


def test_an_early_acknowledgement_fails_the_room():
    world = World(1)
    world.producer.open(ROOM)
    world.producer.receive(b"\0", Ask(ROOM))
    world.producer.receive(b"\0", Ack(ROOM))
    assert world.results["producer"] == ["the peer sent Ack in state ASKED"]


def test_early_consumers_are_bounded():
    world = World(1, max_rooms=2)
    for room in range(3):
        world.consumers[b"\0"].ask(Ask(room), 1)
    world.run()
    assert world.results[b"\0"] == ["the producer has too many rooms open"]


def test_a_named_transport_runs_or_fails():
    auto, shm, tcp, nixl = Transport
    assert [choose_transport(auto, auto, can_share) for can_share in (True, False)] == [shm, tcp]
    assert choose_transport(auto, tcp, True) == tcp
    assert [choose_transport(auto, auto, can_share, True) for can_share in (True, False)] == [shm, nixl]
    for refused in ((nixl, auto, True, False), (shm, auto, False), (shm, tcp, True)):
        with pytest.raises(ValueError, match="--transport"):
            choose_transport(*refused)
