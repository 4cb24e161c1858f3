"""What the router sends about a piece that it has placed on an encoder."""

import logging
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from common import wire
from common.rpc.rooms import Ticket, Transport
from common.transfer import segments
from common.transfer.arena import memory_domain
from common.transfer.transports import choose_transport
from router.cluster.node import Node
from router.request import Piece, Prompt

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placed:
    piece: Piece
    position: int
    encoder: Node
    ticket: Ticket

    def item(self, **fields: Any) -> wire.MultimodalDataItem:
        piece, short_hash = self.piece, int.from_bytes(self.piece.key[:8])
        offsets = [(run.start, run.stop - 1) for run in piece.ranges(self.position)]
        return wire.MultimodalDataItem(
            piece.modality, short_hash, piece.modality.pad_value(short_hash), offsets, **fields
        )

    def share(self, transport: Transport) -> wire.ShmTensorHandle | None:
        """Put the features in shared memory, if they go that way. Raises ValueError or OSError."""
        status = self.encoder.status
        # A router has no pool for NIXL to read.
        ours, theirs = (Transport.TCP if each is Transport.NIXL else each for each in (transport, status.transport))
        can_share = memory_domain() is not None and memory_domain() == status.memory_domain
        if choose_transport(ours, theirs, can_share) is Transport.TCP:
            return None
        try:
            return segments.publish(self.piece.features.main)
        except OSError as error:
            if Transport.SHM in (ours, theirs):
                raise
            log.warning("sending features over tcp, because /dev/shm cannot take them: %s", error)
            return None

    def request(self, attempt: int, handle: wire.ShmTensorHandle | None) -> wire.EncodeRequest:
        features = self.piece.features
        item = self.item(
            feature=None if handle else features.main, feature_shm=handle, model_specific_data=features.named
        )
        room = msgspec.structs.asdict(self.ticket)
        return wire.EncodeRequest(request_id=f"{attempt:x}-{self.position}", items=[item], **room)


def prefill_inputs(pieces: list[Placed], prompt: Prompt, output_tokens: int) -> wire.MultimodalInputs:
    items = [placed.item(encode_handshake=msgspec.structs.asdict(placed.ticket)) for placed in pieces]
    if prompt.mrope_positions is None:
        return wire.MultimodalInputs(items)
    later = np.arange(output_tokens) + len(prompt.token_ids) + prompt.position_delta
    positions = np.hstack([prompt.mrope_positions, np.tile(later, (3, 1))])
    return wire.MultimodalInputs(
        items,
        mrope_positions=wire.Tensor("int64", positions.shape, positions.data),
        mrope_position_delta_scalar=prompt.position_delta,
    )
