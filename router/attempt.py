"""One try at a request, on one choice of nodes and with its own rooms."""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from common import wire
from common.engine.sampling_params import Logprobs, SamplingParams
from common.node import protocol
from common.node.protocol import AttemptMessage, FailureKind, Role
from common.scheduling.claim import Claim
from common.transfer import segments
from common.transfer.arena import memory_domain
from common.transfer.messages import Ticket, Transport, new_room
from common.transfer.transports import choose_transport
from router.errors import RequestError
from router.fleet import Team
from router.node import Node
from router.placement import place_decode, place_pieces, place_prompt
from router.request import Piece, Prompt
from router.telemetry.watch import Watch

log = logging.getLogger(__name__)

Drawn = tuple[int, Logprobs | None]

_AFFINITY_TOKENS = 64


class PreemptedError(Exception):
    """A node needed the memory. Nothing is wrong."""


class InterruptedAttemptError(Exception):
    """A node or a transfer failed. Another attempt may well succeed."""

    def __init__(self, reason: str, suspects: Sequence[Node]) -> None:
        super().__init__(reason)
        self.suspects = suspects


@dataclass(frozen=True)
class _Placed:
    piece: Piece
    position: int
    encoder: Node
    ticket: Ticket

    def item(self, **fields: Any) -> wire.MultimodalDataItem:
        piece, short_hash = self.piece, int.from_bytes(self.piece.key[:8])
        offsets = [(self.position, self.position + piece.rows - 1)]
        return wire.MultimodalDataItem(
            piece.modality, short_hash, piece.modality.pad_value(short_hash), offsets, **fields
        )


class Attempt:
    """Sends the prompt and the output so far to prefill at once. Call `close` however it ends."""

    def __init__(
        self,
        team: Team,
        prompt: Prompt,
        output: list[int],
        sampling: SamplingParams,
        arrival_ns: int,
        claim: Claim,
        transport: Transport,
        is_resumed: bool,
        watch: Watch,
    ) -> None:
        self._watch = watch
        self.cached_tokens = 0
        self._id = secrets.randbits(63)
        self._transport = transport
        self._position_delta = prompt.position_delta
        self._first_index = self._next_index = len(output)
        self._events: asyncio.Queue[Drawn | Exception] = asyncio.Queue()  # at most max_tokens long
        self._assigned: Counter[Node] = Counter()
        self._used: set[Node] = set()
        self._segments: list[wire.ShmTensorHandle] = []
        self._terms: dict[str, Any] = {"claim": claim, "is_resumed": is_resumed}
        self._terms |= {"request_id": watch.record.id, "is_traced": bool(watch.record.timeline)}
        token_ids, prompt_tokens = prompt.token_ids + output, len(prompt.token_ids)
        self._work = protocol.Generation(
            self._id, prompt.model, token_ids, prompt_tokens, sampling, arrival_ns, **self._terms
        )
        keys = [piece.key for _, piece in prompt.pieces]
        self._prefill, self._decode, encoders = _place(team, prompt, has_decode=len(output) + 1 < sampling.max_tokens)
        for node in filter(None, (self._prefill, self._decode, *encoders)):
            node.assigned += 1
            self._assigned[node] += 1
        self.front = {self._prefill, *encoders}
        """The nodes on which the first token depends."""
        self._pieces = [
            _Placed(piece, position, encoder, Ticket(*encoder.address, new_room()))
            for (position, piece), encoder in zip(prompt.pieces, encoders, strict=True)
        ]
        self._by_room = {placed.ticket.bootstrap_room: placed for placed in self._pieces}
        items = [placed.item(encode_handshake=msgspec.structs.asdict(placed.ticket)) for placed in self._pieces]
        kv = Ticket(*self._prefill.address, new_room()) if self._decode else None
        work = protocol.Prefill(**msgspec.structs.asdict(self._work), piece_keys=keys, kv=kv)
        self._submit(self._prefill, work, wire.encode(_inputs(items, prompt, len(output))))

    async def next_token(self, timeout_s: float) -> Drawn:
        if self._events.empty():
            timeout = RequestError(f"no token came for {timeout_s:g} s", status=504, code="stalled")
            timer = asyncio.get_running_loop().call_later(timeout_s, self._events.put_nowait, timeout)
            try:
                event = await self._events.get()
            finally:
                timer.cancel()
        else:
            event = self._events.get_nowait()
        if isinstance(event, Exception):
            raise event
        return event

    def end(self, cause: Exception) -> None:
        """The nodes hear of it at once: a client that has stopped reading must not keep memory that others await."""
        self._events.put_nowait(cause)
        self.close()

    def close(self) -> None:
        for node in list(self._assigned):
            self._unassign(node)
        for node in self._used:
            del node.attempts[self._id]
            node.send(protocol.Cancel(self._id))
        for handle in self._segments:
            segments.discard(handle)
        self._used.clear()
        self._segments.clear()

    def on_message(self, node: Node, message: AttemptMessage) -> None:
        match message:
            case protocol.Need():
                self._offer(message)
            case protocol.Admitted():
                self._on_admitted(message)
            case protocol.Miss(room=room) if room in self._by_room:
                self._send_features(self._by_room[room])
            case protocol.Timed():
                self._watch.on_timed(node, message)
            case protocol.Preempted():
                self.end(PreemptedError())
            case protocol.Failed(kind=FailureKind.TRANSFER):
                placed = self._by_room.get(message.room or -1)
                peer = node if node is not self._prefill else placed.encoder if placed else self._decode or node
                self._prefill.note_cut(peer)
                self.end(InterruptedAttemptError(f"on {node}, {message.reason}", [self._prefill, peer]))
            case protocol.Failed(kind=kind):
                status = {FailureKind.OVERLOADED: 503, FailureKind.TOO_LARGE: 400}.get(kind, 500)
                error = RequestError(f"{node} failed the request: {message.reason}", status=status, code=kind)
                self.end(error)

    def on_token(self, index: int, token: int, logprobs: Logprobs | None) -> None:
        if index != self._next_index:
            self.end(InterruptedAttemptError(f"token {index} came in place of {self._next_index}", []))
            return
        self._next_index += 1
        self._events.put_nowait((token, logprobs))
        self._watch.on_token()
        if index == self._first_index:
            for placed in self._pieces:
                self._unassign(placed.encoder)
            if self._decode:
                self._decode.send(protocol.Start(self._id, token))
        elif index == self._first_index + 1:
            self._unassign(self._prefill)

    def on_lost(self, node: Node, reason: str) -> None:
        if node in self._assigned:  # else it has done its part
            self.end(InterruptedAttemptError(f"{node} {reason}", [node]))

    def _offer(self, need: protocol.Need) -> None:
        needed = set(need.pieces)
        for index, placed in enumerate(self._pieces):
            if index in needed:
                piece, room = placed.piece, placed.ticket.bootstrap_room
                model = self._work.model
                offer = protocol.Offer(self._id, model, piece.key, piece.rows, room, need.consumers, **self._terms)
                self._submit(placed.encoder, offer)

    def _on_admitted(self, admitted: protocol.Admitted) -> None:
        """Decode hears of an attempt only now. Otherwise each pool could fill with what the other has queued."""
        self.cached_tokens = admitted.cached_tokens
        if self._decode:
            work = msgspec.structs.asdict(self._work)
            decode = protocol.Decode(
                **work, ticket=admitted.ticket, position_delta=self._position_delta, source=self._prefill.address
            )
            self._submit(self._decode, decode)

    def _send_features(self, placed: _Placed) -> None:
        encoder, ticket = placed.encoder, placed.ticket
        try:
            handle = self._share(placed.piece.features, encoder)
        except (ValueError, OSError) as error:
            self.end(RequestError(f"cannot send features to {encoder}: {error}", status=500))
            return
        item = placed.item(feature_shm=handle) if handle else placed.item(feature=placed.piece.features)
        request_id = f"{self._id:x}-{placed.position}"
        request = wire.EncodeRequest(request_id=request_id, items=[item], **msgspec.structs.asdict(ticket))
        encoder.send(protocol.Features(self._id), wire.encode(request))

    def _share(self, features: wire.Tensor, encoder: Node) -> wire.ShmTensorHandle | None:
        settings = self._transport, encoder.status.transport  # a router has no pool for NIXL to read
        transports = [Transport.TCP if setting is Transport.NIXL else setting for setting in settings]
        can_share = memory_domain() is not None and memory_domain() == encoder.status.memory_domain
        if choose_transport(transports[0], transports[1], can_share) is Transport.TCP:
            return None
        try:
            self._segments.append(segments.publish(features))
        except OSError as error:
            if Transport.SHM in transports:
                raise
            log.warning("sending features over tcp, because /dev/shm cannot take them: %s", error)
            return None
        return self._segments[-1]

    def _unassign(self, node: Node) -> None:
        node.assigned -= self._assigned.pop(node, 0)

    def _submit(self, node: Node, work: protocol.Work, frames: list[wire.Frame] | None = None) -> None:
        self._used.add(node)
        node.attempts[self._id] = self
        node.send(work, frames or ())
        if node.lost and node in self._assigned:  # since it was chosen, so this request is not the cause
            self.end(InterruptedAttemptError(f"{node} {node.lost}", []))


def _place(team: Team, prompt: Prompt, has_decode: bool) -> tuple[Node, Node | None, list[Node]]:
    """Prefill, decode and each piece's encoder. Pairs whose transfer has lately failed are the last resort."""

    def loads(nodes: dict[str, Node]) -> dict[str, int]:
        return {id_: node.load for id_, node in nodes.items()}

    encoders, prefills, decoders = (team.nodes[role] for role in (Role.ENCODE, Role.PREFILL, Role.DECODE))
    peers = [nodes for nodes, is_needed in ((encoders, prompt.pieces), (decoders, has_decode)) if is_needed]
    connected = {id_: node for id_, node in prefills.items() if all(map(node.reachable, peers))}
    prefill = prefills[place_prompt(_affinity(prompt), loads(connected or prefills))]
    decode = decoders[place_decode(loads(prefill.reachable(decoders) or decoders))] if has_decode else None
    ids = place_pieces([piece.key for _, piece in prompt.pieces], loads(prefill.reachable(encoders) or encoders))
    return prefill, decode, [encoders[id_] for id_ in ids]


def _inputs(items: list[wire.MultimodalDataItem], prompt: Prompt, output_tokens: int) -> wire.MultimodalInputs:
    if prompt.mrope_positions is None:
        return wire.MultimodalInputs(items)
    later = np.arange(output_tokens) + len(prompt.token_ids) + prompt.position_delta
    positions = np.hstack([prompt.mrope_positions, np.tile(later, (3, 1))])
    return wire.MultimodalInputs(
        items,
        mrope_positions=wire.Tensor("int64", positions.shape, positions.data),
        mrope_position_delta_scalar=prompt.position_delta,
    )


def _affinity(prompt: Prompt) -> bytes:
    """What a follow-up question has in common with the turns before it."""
    return prompt.pieces[0][1].key if prompt.pieces else msgspec.msgpack.encode(prompt.token_ids[:_AFFINITY_TOKENS])
