"""Error feedback: a device adds what it has not delivered to its next update."""

from collections.abc import Sequence

from floa_flower.radio.arrays import Array, get_namespace, get_numpy_dtype, to_device
from floa_flower.radio.randomness import Sender


def load_residual(sender: Sender, updates: Array) -> Array | None:
    """Return the sender's stored (entries,) residual on the device of `updates`, or None if it has none."""
    if "residual" not in sender.memory:
        return None
    return to_device(sender.memory["residual"], updates, get_numpy_dtype(updates))


def add_residuals(updates: Array, residuals: Sequence[Array | None]) -> Array:
    """Return a new (devices, entries) array of each update plus its residual, if it has one."""
    xp = get_namespace(updates)
    if all(residual is None for residual in residuals):
        return xp.asarray(updates, copy=True)
    zeros = xp.zeros(updates.shape[1], dtype=updates.dtype, device=updates.device)
    corrected = xp.stack([zeros if row is None else row for row in residuals])
    corrected += updates
    return corrected


def store_residuals(residuals: Array, senders: Sequence[Sender]) -> None:
    """Store each row of (devices, entries) `residuals` in its sender's memory."""
    xp = get_namespace(residuals)
    for index, sender in enumerate(senders):
        # A view would keep the whole batch in memory until each of its devices is sampled again.
        sender.memory["residual"] = xp.asarray(residuals[index, :], copy=True if len(senders) > 1 else None)
