"""One try at a request, on one route and with its own rooms. `states.py` names the steps that it goes through."""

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
from router.generation.assignments import Assignments
from router.generation.pieces import Placed, prefill_inputs
from router.generation.states import TRANSITIONS, AttemptState, Event
from router.generation.token_queue import TokenQueue
from router.placement.routing import Route, Routing
from router.request import Prompt
from router.settings import ServingSettings
from router.telemetry.latency import LatencyRecorder


class PreemptedError(Exception):
    """A node needed the memory. Nothing is wrong."""


class InterruptedAttemptError(Exception):
    """A node, a step or a transfer failed. Another attempt may well succeed."""

    def __init__(self, reason: str, suspects: Sequence[Node], kind: FailureKind = FailureKind.TRANSFER) -> None:
        super().__init__(reason)
        self.suspects = suspects
        self.kind = kind
        """What failed, if none of the suspects is lost."""


class Attempt:
    """`work` holds the prompt and the output so far. Call `start`, and `close` however it ends."""

    def __init__(
        self,
        work: protocol.Generation,
        prompt: Prompt,
        route: Route,
        routing: Routing,
        settings: ServingSettings,
        recorder: LatencyRecorder,
    ) -> None:
        self.state = AttemptState.NEW
        self.tokens = TokenQueue(settings.stall_timeout_s)
        self.cached_tokens = 0
        self._id, self._work, self._prompt, self._route = work.attempt, work, prompt, route
        self._routing = routing
        self._transport = settings.transport
        self._recorder = recorder
        self._prefill = route.prefill  # the node that computes the prompt
        self._kv_room: Ticket | None = None
        self._output = work.token_ids[work.prompt_tokens :]
        self._first_index = len(self._output)
        self._assignments = Assignments()
        self._used: set[Node] = set()
        self._by_room: dict[int, Placed] = {}
        self._offered: list[Placed] = []
        self._segments: list[wire.ShmTensorHandle] = []

    def start(self) -> None:
        route = self._route
        if route.decode and route.decode is not route.prefill:
            self._assignments.add(route.decode)
        if route.decode and route.local_tokens:
            self._propose_to(route.decode, route.local_tokens)
        else:
            self._submit_prompt()

    def end(self, cause: Exception) -> None:
        """The nodes hear of it at once: a client that has stopped reading must not keep memory that others await."""
        self.tokens.put(cause)
        self.close()

    def close(self) -> None:
        if self.state is AttemptState.STREAMING and self._route.decode:
            self._routing.note_kv(self._prompt, self._output[:-1], self._route.decode)
        self.state = AttemptState.ENDED
        self.tokens.close()
        self._assignments.clear()
        for node in self._used:
            del node.attempts[self._id]
            node.send(protocol.Cancel(self._id))
        for handle in self._segments:
            segments.discard(handle)
        self._used.clear()
        self._segments.clear()

    def on_message(self, node: Node, message: AttemptMessage) -> None:
        match message:
            case protocol.Declined() if self._advance(Event.DECLINED):
                self._submit_prompt()
            case protocol.Admitted() if self._advance(Event.ADMITTED):
                self.cached_tokens = message.cached_tokens
            case protocol.Need() if self._advance(Event.NEED):
                self._offer(message)
            case protocol.Handoff() if self._advance(Event.HANDOFF):
                self._hand_off(message)
            case protocol.Miss(room=room) if room in self._by_room:
                self._send_features(self._by_room[room])
            case protocol.Timed():
                self._recorder.on_timed(node, message)
            case protocol.Preempted():
                self.end(PreemptedError())
            case protocol.Failed():
                self.end(self._error(node, message))

    def on_token(self, index: int, token: int, logprobs: Logprobs | None) -> None:
        if index != len(self._output):
            self.end(InterruptedAttemptError(f"token {index} came in place of {len(self._output)}", []))
            return
        before = self.state
        if before is not AttemptState.STREAMING:
            if not self._advance(Event.TOKEN):
                return
            if before is AttemptState.HANDING_OFF:
                self._assignments.remove(self._prefill)
            else:
                self._on_first_token(token)
        self._output.append(token)
        self.tokens.put((token, logprobs))
        self._recorder.on_token()

    def on_lost(self, node: Node, reason: str) -> None:
        if node in self._assignments:  # else it has done its part
            self.end(InterruptedAttemptError(f"{node} {reason}", [node]))

    def _advance(self, event: Event) -> bool:
        """False for an event that is out of turn, which ends the attempt."""
        following = TRANSITIONS.get((self.state, event))
        if following is None:
            self.end(InterruptedAttemptError(f"{event.name} came in the state {self.state.name}", [self._prefill]))
            return False
        self.state = following
        return True

    def _propose_to(self, decode: Node, tokens: int) -> None:
        self._advance(Event.PROPOSE)
        self._prefill = decode
        self._assignments.queue_prompt(decode, tokens)
        least = max(0, len(self._work.token_ids) - self._routing.max_local_tokens)
        self._send_work(decode, protocol.LocalPrefill(**self._for_decode(), least_cached_tokens=least))

    def _submit_prompt(self) -> None:
        prompt, route = self._prompt, self._route
        self._advance(Event.SUBMIT)
        self._prefill = route.prefill
        self._assignments.queue_prompt(route.prefill, route.prefill_tokens)
        for node in (route.prefill, *route.encoders):
            self._assignments.add(node)
        pieces = [
            Placed(piece, position, encoder, Ticket(*encoder.address, new_room()))
            for (position, piece), encoder in zip(prompt.pieces, route.encoders, strict=True)
        ]
        self._by_room = {placed.ticket.bootstrap_room: placed for placed in pieces}
        if route.decode and route.decode is not route.prefill:
            self._kv_room = Ticket(*route.prefill.address, new_room())
        keys = [placed.piece.key for placed in pieces]
        work = protocol.Prefill(**asdict(self._work), piece_keys=keys, kv=self._kv_room)
        self._send_work(route.prefill, work, wire.encode(prefill_inputs(pieces, prompt, self._first_index)))

    def _offer(self, need: protocol.Need) -> None:
        needed, work = set(need.pieces), self._work
        qos = {name: getattr(work, name) for name in ("tenant", "is_resumed", "request_id", "is_traced", "salt")}
        for index, (room, placed) in enumerate(self._by_room.items()):
            if index in needed and self.state is not AttemptState.ENDED:  # as it does if an encoder is lost
                piece = placed.piece
                self._offered.append(placed)
                offer = protocol.Offer(self._id, work.model, piece.key, piece.rows, room, need.consumers, **qos)
                self._send_work(placed.encoder, offer)

    def _hand_off(self, handoff: protocol.Handoff) -> None:
        """Decode hears of an attempt only now. Otherwise each pool could fill with what the other has queued."""
        if self._route.decode and self._kv_room:
            work = protocol.Decode(**self._for_decode(), kv=self._kv_room, kv_location=handoff.kv_location)
            self._send_work(self._route.decode, work)

    def _on_first_token(self, token: int) -> None:
        if self.state is AttemptState.HANDING_OFF and self._route.decode:
            self._route.decode.send(protocol.Start(self._id, token))
        self._assignments.clear_prompt()
        for encoder in self._route.encoders:
            self._assignments.remove(encoder)
        for placed in self._offered:
            self._routing.note_piece(placed.piece.key, placed.encoder)
        self._routing.note_kv(self._prompt, self._output, self._prefill)

    def _error(self, node: Node, failed: protocol.Failed) -> Exception:
        if failed.kind is FailureKind.STEP:
            return InterruptedAttemptError(f"on {node}, {failed.reason}", [node], failed.kind)
        if failed.kind is FailureKind.TRANSFER:
            peer = self._transfer_peer(node, failed.room)
            self._prefill.note_failed_transfer(peer)
            return InterruptedAttemptError(f"on {node}, {failed.reason}", [self._prefill, peer])
        status = {FailureKind.OVERLOADED: 503, FailureKind.TOO_LARGE: 400}.get(failed.kind, 500)
        return RequestError(f"{node} failed the request: {failed.reason}", status=status, code=failed.kind)

    def _transfer_peer(self, reporter: Node, room: int | None) -> Node:
        """Every transfer has the node that prefills at one end. This is the other."""
        if reporter is not self._prefill:
            return reporter
        if room in self._by_room:
            return self._by_room[room].encoder
        return self._route.decode or reporter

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

    def _send_work(self, node: Node, work: protocol.Work, frames: Sequence[wire.Frame] = ()) -> None:
        self._used.add(node)
        node.attempts[self._id] = self
        node.send(work, frames)
        if node.lost and node in self._assignments:  # since it was chosen, so this request is not the cause
            self.end(InterruptedAttemptError(f"{node} {node.lost}", []))
