"""One try at a request, on one route and with its own rooms."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from common import wire
from common.rpc import protocol
from common.rpc.protocol import AttemptMessage, FailureKind
from common.rpc.rooms import Ticket, new_room
from common.scheduling.sampling_params import Logprobs
from common.transfer import segments
from router.cluster.node import Node
from router.errors import RequestError
from router.generation.pieces import Placed, prefill_inputs
from router.generation.token_queue import TokenQueue
from router.placement.routing import Route, Routing
from router.request import Prompt
from router.settings import ServingSettings
from router.telemetry.latency import LatencyRecorder


class PreemptedError(Exception):
    """A node needed the memory. Nothing is wrong."""


class InterruptedAttemptError(Exception):
    """A node or a transfer failed. Another attempt may well succeed."""

    def __init__(self, reason: str, suspects: Sequence[Node]) -> None:
        super().__init__(reason)
        self.suspects = suspects


class Attempt:
    """Sends `work`, which holds the prompt and the output so far, at once. Call `close` however it ends."""

    def __init__(
        self,
        work: protocol.Generation,
        prompt: Prompt,
        route: Route,
        routing: Routing,
        settings: ServingSettings,
        recorder: LatencyRecorder,
    ) -> None:
        self.tokens = TokenQueue(settings.stall_timeout_s)
        self.cached_tokens = 0
        self._id, self._work, self._prompt = work.attempt, work, prompt
        self._route, self._prefill, self._decode = route, route.prefill, route.decode
        self._routing = routing
        self._transport = settings.transport
        self._recorder = recorder
        self._output = work.token_ids[work.prompt_tokens :]
        self._first_index = len(self._output)
        self._assigned: Counter[Node] = Counter()
        self._queued: tuple[Node, int] | None = None
        self._used: set[Node] = set()
        self._by_room: dict[int, Placed] = {}
        self._offered: list[Placed] = []
        self._segments: list[wire.ShmTensorHandle] = []
        self._is_local = False
        self.ttft_nodes = {self._prefill, *route.encoders}
        """The nodes on which the first token depends."""
        if self._decode:
            self._assign(self._decode)
        if self._decode and route.local_tokens:
            self._prefill_locally(self._decode, route.local_tokens)
        else:
            self._prefill_remotely()

    def end(self, cause: Exception) -> None:
        """The nodes hear of it at once: a client that has stopped reading must not keep memory that others await."""
        self.tokens.put(cause)
        self.close()

    def close(self) -> None:
        if self._decode in self._used and self._decode and len(self._output) > self._first_index + 1:
            self._routing.note_kv(self._prompt, self._output[:-1], self._decode)
        self.tokens.close()
        self._queue(None)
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
            case protocol.Admitted():
                self._on_admitted(message)
            case protocol.Need():
                self._offer(message)
            case protocol.Miss(room=room) if room in self._by_room:
                self._send_features(self._by_room[room])
            case protocol.Declined() if self._is_local:
                self._prefill_remotely()
            case protocol.Timed():
                self._recorder.on_timed(node, message)
            case protocol.Preempted():
                self.end(PreemptedError())
            case protocol.Failed(kind=FailureKind.TRANSFER):
                placed = self._by_room.get(message.room or -1)
                peer = node if node is not self._prefill else placed.encoder if placed else self._decode or node
                self._prefill.note_failed_transfer(peer)
                self.end(InterruptedAttemptError(f"on {node}, {message.reason}", [self._prefill, peer]))
            case protocol.Failed(kind=kind):
                status = {FailureKind.OVERLOADED: 503, FailureKind.TOO_LARGE: 400}.get(kind, 500)
                error = RequestError(f"{node} failed the request: {message.reason}", status=status, code=kind)
                self.end(error)

    def on_token(self, index: int, token: int, logprobs: Logprobs | None) -> None:
        if index != len(self._output):
            self.end(InterruptedAttemptError(f"token {index} came in place of {len(self._output)}", []))
            return
        if index == self._first_index:
            self._on_first_token(token)
        elif index == self._first_index + 1:
            self._unassign(self._prefill)
        self._output.append(token)
        self.tokens.put((token, logprobs))
        self._recorder.on_token()

    def on_lost(self, node: Node, reason: str) -> None:
        if node in self._assigned:  # else it has done its part
            self.end(InterruptedAttemptError(f"{node} {reason}", [node]))

    def _prefill_locally(self, decode: Node, tokens: int) -> None:
        self._is_local = True
        self.ttft_nodes.add(decode)  # beside the others, which get the prompt if it is declined
        self._queue((decode, tokens))
        least = max(0, len(self._work.token_ids) - self._routing.max_local_tokens)
        self._submit(decode, protocol.LocalPrefill(**self._for_decode(), least_cached_tokens=least))

    def _prefill_remotely(self) -> None:
        prompt, route = self._prompt, self._route
        self._is_local = False
        self._queue((route.prefill, route.prefill_tokens))
        for node in (route.prefill, *route.encoders):
            self._assign(node)
        pieces = [
            Placed(piece, position, encoder, Ticket(*encoder.address, new_room()))
            for (position, piece), encoder in zip(prompt.pieces, route.encoders, strict=True)
        ]
        self._by_room = {placed.ticket.bootstrap_room: placed for placed in pieces}
        kv = Ticket(*route.prefill.address, new_room()) if self._decode else None
        work = protocol.Prefill(**asdict(self._work), piece_keys=[placed.piece.key for placed in pieces], kv=kv)
        self._submit(route.prefill, work, wire.encode(prefill_inputs(pieces, prompt, self._first_index)))

    def _offer(self, need: protocol.Need) -> None:
        needed, work = set(need.pieces), self._work
        qos = {name: getattr(work, name) for name in ("tenant", "is_resumed", "request_id", "is_traced")}
        for index, (room, placed) in enumerate(self._by_room.items()):
            if index in needed:
                piece = placed.piece
                self._offered.append(placed)
                offer = protocol.Offer(self._id, work.model, piece.key, piece.rows, room, need.consumers, **qos)
                self._submit(placed.encoder, offer)

    def _on_admitted(self, admitted: protocol.Admitted) -> None:
        """Decode hears of an attempt only now. Otherwise each pool could fill with what the other has queued."""
        self.cached_tokens = admitted.cached_tokens
        if self._decode and not self._is_local:
            work = protocol.Decode(**self._for_decode(), ticket=admitted.ticket, source=self._prefill.address)
            self._submit(self._decode, work)

    def _on_first_token(self, token: int) -> None:
        self._queue(None)
        if self._decode and not self._is_local:
            self._decode.send(protocol.Start(self._id, token))
        for encoder in self._route.encoders:
            self._unassign(encoder)
        for placed in self._offered:
            self._routing.note_piece(placed.piece.key, placed.encoder)
        self._routing.note_kv(self._prompt, self._output, (self._is_local and self._decode) or self._prefill)

    def _send_features(self, placed: Placed) -> None:
        try:
            handle = placed.share(self._transport)
        except (ValueError, OSError) as error:
            self.end(RequestError(f"cannot send features to {placed.encoder}: {error}", status=500))
            return
        self._segments += [handle] if handle else []
        placed.encoder.send(protocol.Features(self._id), wire.encode(placed.request(self._id, handle)))

    def _for_decode(self) -> dict[str, Any]:
        return asdict(self._work) | {
            "media_spans": self._prompt.media_spans,
            "position_delta": self._prompt.position_delta,
        }

    def _queue(self, queued: tuple[Node, int] | None) -> None:
        """Say which node has how many of the prompt's tokens still to compute."""
        for entry, sign in ((self._queued, -1), (queued, +1)):
            if entry:
                entry[0].assigned_tokens += sign * entry[1]
        self._queued = queued

    def _assign(self, node: Node) -> None:
        node.assigned += 1
        self._assigned[node] += 1

    def _unassign(self, node: Node) -> None:
        node.assigned -= self._assigned.pop(node, 0)

    def _submit(self, node: Node, work: protocol.Work, frames: Sequence[wire.Frame] = ()) -> None:
        self._used.add(node)
        node.attempts[self._id] = self
        node.send(work, frames)
        if node.lost and node in self._assigned:  # since it was chosen, so this request is not the cause
            self.end(InterruptedAttemptError(f"{node} {node.lost}", []))
