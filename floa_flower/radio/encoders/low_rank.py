"""PowerSGD (Vogels et al., 2019) with one transmission per round: error feedback, and alternating power iteration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.arrays import Array, get_namespace, get_numpy_dtype, split_rows, to_device
from floa_flower.radio.encoders.base import BatchEncoder
from floa_flower.radio.encoders.residuals import add_residuals, load_residual, store_residuals
from floa_flower.radio.encoders.subspace import Shapes, Subspace, compute_basis, list_blocks
from floa_flower.radio.payload import Payload, build_payloads, compute_row_max_abs, require_finite_rows
from floa_flower.radio.randomness import Round, Sender, create_generator
from floa_flower.validation import require_count


@dataclass(frozen=True)
class LowRank(BatchEncoder):
    """An encoder that sends each matrix times a shared basis, on alternating sides, with error feedback.

    The server orthonormalizes the received mean, which gives the next round's basis. Vectors are sent whole.

    Args:
        rank: The number of vectors in each matrix's basis.

    Raises:
        ValueError: If an argument is invalid.
    """

    rank: int = 4
    derived_broadcast_keys: ClassVar[frozenset[str]] = frozenset({"basis", "is_left", "entries"})
    resends_payloads = True

    def __post_init__(self) -> None:
        require_count("rank", self.rank)

    def _encode_batch(self, updates: Array, senders: Sequence[Sender]) -> list[Payload]:
        """Add the stored residuals, project the sums, and store the rest as the next residuals."""
        first, xp = senders[0], get_namespace(updates)
        shapes = tuple(first.shapes) or ((updates.shape[1],),)
        state = self._get_state(first.broadcast, first.seed, shapes)
        subspace = self._build_subspace(state, shapes, updates)
        corrected = add_residuals(updates, [self._load_undelivered(sender, shapes, updates) for sender in senders])
        factors = subspace.project(corrected)
        if any(sender.trained_entries < updates.shape[1] for sender in senders):
            # The server discards a tensor that no device changed, so its residual must wait for the next change.
            for block in subspace.blocks:
                is_changed = compute_row_max_abs(updates[:, block.update_span]) > 0
                factors[:, block.payload_span] *= to_device(is_changed[:, None], updates, get_numpy_dtype(updates))
        require_finite_rows(factors)
        for span, rows in subspace.iter_tensors(factors):
            corrected[:, span] -= rows
        store_residuals(corrected, senders)
        for sender, sent in zip(senders, split_rows(factors), strict=True):
            sender.memory |= {"sent": xp.asarray(sent, copy=True), "basis": state["basis"], "is_left": state["is_left"]}
        return build_payloads(factors)

    def decode(self, received: NDArray, round: Round) -> NDArray:
        """Multiply each factor by its basis, and broadcast the orthonormalized factors as the next bases."""
        shapes = tuple(round.shapes) or ((round.entries,),)
        subspace = self._build_subspace(self._get_state(round.broadcast, round.seed, shapes), shapes, received)
        if received.any():  # Otherwise no device was received, and the current bases are still the best.
            basis = compute_basis(received, subspace.blocks, self.rank, round.generator("basis"))
            round.broadcast.update(basis=basis, is_left=not subspace.is_left, entries=round.entries)
        return subspace.reconstruct(received)

    def noise_gain(self, round: Round) -> float:
        """Return 1, since the bases are orthonormal."""
        return 1.0

    def _get_state(self, broadcast: Mapping[str, Any], seed: int, shapes: Shapes) -> Mapping:
        """Return the broadcast, or the initial state if there is none for updates of this length."""
        initial = _get_initial_state(seed, shapes, self.rank)
        return broadcast if broadcast.get("entries") == initial["entries"] else initial

    def _build_subspace(self, state: Mapping[str, Any], shapes: Shapes, like: Array) -> Subspace:
        basis = to_device(state["basis"], like, get_numpy_dtype(like))
        return Subspace(shapes, self.rank, bool(state["is_left"]), basis)

    def _load_undelivered(self, sender: Sender, shapes: Shapes, updates: Array) -> Array | None:
        """Return the residual, plus the last payload if that was not delivered. The bases may have changed since."""
        if (residual := load_residual(sender, updates)) is None or sender.was_delivered:
            return residual
        subspace = self._build_subspace(sender.memory, shapes, updates)
        return residual + subspace.reconstruct(to_device(sender.memory["sent"], updates, get_numpy_dtype(updates)))


@lru_cache(maxsize=1)
def _get_initial_state(seed: int, shapes: Shapes, rank: int) -> dict[str, Any]:
    """Return random right bases, which follow a left payload of zeros."""
    blocks = list_blocks(shapes, rank, True)
    basis = compute_basis(np.zeros(blocks[-1].payload_span.stop), blocks, rank, create_generator(seed, "basis", 0))
    return {"basis": basis, "is_left": np.array(False), "entries": blocks[-1].update_span.stop}
