"""Random draws that depend only on the seed, the round number and the device id."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio.arrays import iter_column_tiles
from floa_flower.radio.memory import BROADCAST, NAMESPACES, ROLE_NAMESPACES
from floa_flower.radio.payload import CHUNK_SIZE
from floa_flower.validation import require_choice

_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_MIN_THREADED_DRAWS = 2**17  # Fewer draws take less time than starting a thread.


def create_generator(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """Return a generator that is independent for each `purpose` and each tuple of `keys`."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(crc32(purpose.encode()), *keys)))


def draw_random_bytes(rng: np.random.Generator, count: int) -> NDArray[np.uint8]:
    """Return `count` uniformly random bytes."""
    return np.asarray(rng.bit_generator.random_raw(-(-count // 8)), "<u8").view(np.uint8)[:count]


@contextmanager
def draw_normals_concurrently(vector: NDArray, rng: np.random.Generator) -> Iterator[Callable[[slice], NDArray]]:
    """Fill `vector` with standard normals in a thread. Yield a function that waits for a slice and returns it."""
    draw = partial(rng.standard_normal, dtype=vector.dtype)
    if len(vector) < _MIN_THREADED_DRAWS:
        draw(out=vector)
        yield vector.__getitem__
        return
    with ThreadPoolExecutor(1) as pool:
        futures = [pool.submit(draw, out=chunk) for chunk in iter_column_tiles(vector, CHUNK_SIZE)]

        def wait_for_span(span: slice) -> NDArray:
            futures[(min(span.stop, len(vector)) - 1) // CHUNK_SIZE].result()
            return vector[span]

        yield wait_for_span


def _hash_words(words: NDArray) -> NDArray:
    """Apply the output function of SplitMix64."""
    words = (words ^ (words >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> 27)) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> 31)


@dataclass(eq=False, slots=True)  # Not frozen: that makes construction slower than encoding a short update.
class Sender:
    """One device in one round, as `Encoder.encode` receives it.

    Attributes:
        seed: The run's seed.
        round: The round number, from 1.
        device_id: The device's id.
        trained_entries: The number of entries in the tensors that the device changed.
        memory: Numbers and arrays that persist to this device's next round.
        metrics: Numbers that are averaged over the devices and reported with the round.
        broadcast: The read-only arrays that the server's `Round.broadcast` had at the end of the last round.
        was_delivered: False if the device stores memory, and its last payload was silenced, late or lost.
        shapes: The shapes of the tensors in the update, in order. With no model, it is by default one vector.
    """

    seed: int
    round: int
    device_id: int
    trained_entries: int
    memory: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    broadcast: Mapping[str, NDArray] = field(default_factory=dict)
    was_delivered: bool = True
    shapes: Sequence[tuple[int, ...]] = ()

    def generator(self, purpose: str) -> np.random.Generator:
        """Create a random generator for this device and round.

        Args:
            purpose: A name that selects the stream. Different names give independent streams.

        Returns:
            A new generator, which gives the same draws on every call.
        """
        return create_generator(self.seed, purpose, self.round, self.device_id)


@dataclass(frozen=True, eq=False)
class Boost:
    """The devices that exceed their assigned power, and the factor on their assigned or full-power amplitude."""

    device_ids: NDArray[np.int64]
    amplitude: float
    is_full_power: bool


@dataclass(frozen=True, eq=False)
class Round:
    """One round, as the server's components receive it. A device's draws do not depend on the other devices.

    Attributes:
        seed: The run's seed.
        number: The round number, from 1.
        device_ids: (devices,) ids, in the order of every per-device array.
        entries: The length of an update.
        memory: Numbers and arrays that persist to the next round. A component receives its entry of `namespaces`; only
            `Scheme.transmit` receives the flat `Memory.server`.
        metrics: Numbers that are reported with this round.
        model: The global model's tensors that the updates refer to. Empty if there is no model.
        shapes: The shapes of the tensors in an update, as in `Sender.shapes`.
        namespaces: The memory of each of the server's components.
        slot: The index of the transmission, where a round has several. Each has its own noise and the same fades.
        boost: The attackers' excess power, which `compute_boosts` applies.
    """

    seed: int
    number: int
    device_ids: NDArray[np.int64]
    entries: int = 0
    memory: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    model: Sequence[NDArray] = ()
    shapes: Sequence[tuple[int, ...]] = field(default=(), kw_only=True)
    namespaces: dict[str, dict[str, Any]] = field(default_factory=dict, kw_only=True, repr=False)
    slot: int = field(default=0, kw_only=True)
    boost: Boost | None = field(default=None, kw_only=True, repr=False)

    @property
    def broadcast(self) -> dict[str, Any]:
        """Numbers and arrays that persist, and that encoders read in the next round. The downlink carries them."""
        return self.namespaces.setdefault(BROADCAST, {})

    def select_namespace(self, namespace: str) -> Round:
        """Return the same round for another component.

        Args:
            namespace: "encoder", "alignment", "power_rule", "fading", "uplink", or a role of the round.

        Returns:
            A Round whose `memory` is that component's dict.

        Raises:
            ValueError: if `namespace` is unknown.
        """
        require_choice("namespace", namespace, (*NAMESPACES, *ROLE_NAMESPACES))
        return replace(self, memory=self.namespaces.setdefault(namespace, {}))

    def at(self, number: int) -> Round:
        """Change the round number.

        Args:
            number: The new round number. Draws that are fixed for a run use 0.

        Returns:
            A copy with the same devices and memory.
        """
        return replace(self, number=number)

    def only(self, devices: NDArray) -> Round:
        """Select a subset of the devices.

        Args:
            devices: A (devices,) mask, or indices into `device_ids`.

        Returns:
            A copy with those devices and the same memory.
        """
        return replace(self, device_ids=self.device_ids[devices])

    def generator(self, purpose: str) -> np.random.Generator:
        """Create a random generator for this round and slot that belongs to no device, as for the receiver's noise.

        Args:
            purpose: A name that selects the stream. Different names give independent streams.

        Returns:
            A new generator, which gives the same draws on every call.
        """
        return create_generator(self.seed, f"{purpose}, slot {self.slot}" if self.slot else purpose, self.number)

    def compute_boosts(self, sent_mw: NDArray, limit_mw: float) -> NDArray[np.float64]:
        """Compute the factors by which attackers multiply their amplitudes, after the power control.

        Args:
            sent_mw: (..., devices) assigned transmit powers, in mW.
            limit_mw: The link's power limit, in mW.

        Returns:
            Factors of the same shape, which are 1 for an honest device.
        """
        ratios = np.ones(np.shape(sent_mw))
        if self.boost is None:
            return ratios
        if self.boost.is_full_power:
            np.divide(limit_mw, sent_mw, out=ratios, where=(sent_mw > 0) & (sent_mw < limit_mw))
        return np.where(np.isin(self.device_ids, self.boost.device_ids), self.boost.amplitude * np.sqrt(ratios), 1)

    def uniform(self, purpose: str, blocks: range = range(1)) -> NDArray[np.float64]:
        """Draw uniform values for each device.

        Args:
            purpose: A name that selects the stream.
            blocks: The indices of the draws in each device's stream.

        Returns:
            (devices, blocks) values in the open interval (0, 1).
        """
        # Counter-based: a Generator for each of 10,000 devices would cost more than the channel.
        key = create_generator(self.seed, purpose, self.number).bit_generator.random_raw()
        streams = _hash_words(np.uint64(key) + self.device_ids.astype(np.uint64) * _SPLITMIX_INCREMENT)
        counters = np.arange(blocks.start, blocks.stop, dtype=np.uint64) * _SPLITMIX_INCREMENT
        return ((_hash_words(streams[:, None] + counters) >> 12) + 0.5) * 2.0**-52

    def complex_normal(self, purpose: str, blocks: range = range(1)) -> NDArray[np.complex128]:
        """Draw standard complex normal values for each device.

        Args:
            purpose: A name that selects the stream.
            blocks: The indices of the draws in each device's stream.

        Returns:
            (devices, blocks) values from CN(0, 1).
        """
        uniform = self.uniform(purpose, range(2 * blocks.start, 2 * blocks.stop))
        return np.sqrt(-np.log(uniform[:, ::2])) * np.exp(2j * np.pi * uniform[:, 1::2])
