"""Chooses a run's attackers, and applies their attack to a round's updates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from floa_flower.parameters.layout import Layout, Update
from floa_flower.radio import Memory, Round, Scheme
from floa_flower.radio.arrays import to_read_only
from floa_flower.radio.memory import forbid_mutation, replace_namespace
from floa_flower.radio.payload import NotFiniteError, compute_max_abs
from floa_flower.radio.randomness import Boost
from floa_flower.rounds.attacks import Attack, AttackRound
from floa_flower.rounds.device_table import read_values, write_values
from floa_flower.rounds.encoding import EncodedUpdate, RoundEncoder
from floa_flower.rounds.network import Network, open_namespace
from floa_flower.rounds.policies import draw_sample

TABLE_KEY = "is attacker"  # The prefix of its keys in `Memory.server`.
# Under an attack on labels: the config entry that tells a client whether it attacks, and its metric that confirms it.
LABELS_CONFIG_KEY, LABELS_METRIC_KEY = "change-labels", "changed-labels"


def choose_attackers(attack: Attack, seed: int, device_ids: Sequence[int], memory: Memory) -> Memory:
    """Return `memory` with a fixed role for each new device, so that the attackers keep their fraction of all."""
    server, ids = dict(memory.server), np.array(device_ids, np.int64)
    new_ids, flags = ids[np.isnan(read_values(server, TABLE_KEY, ids, np.nan))], server.get(TABLE_KEY, np.zeros(0))
    total = len(flags) + len(new_ids)
    count = min(math.floor(round(attack.fraction * total, 9)), total - 1)
    if attack.fraction and count < 1:
        raise ValueError(
            f"the attack's fraction={attack.fraction} has no effect: it is less than one of the {total} connected "
            "devices; raise it, or start with more devices"
        )
    attacker_ids = new_ids[draw_sample(Round(seed, 0, new_ids), max(count - int(flags.sum()), 0), "attacker")]
    write_values(server, TABLE_KEY, new_ids, np.isin(new_ids, attacker_ids))
    return replace(memory, server=server)


def find_attackers(device_ids: Sequence[int], memory: Memory) -> NDArray[np.bool_]:
    """Return the (devices,) mask of the attackers in a memory from `choose_attackers`."""
    return read_values(memory.server, TABLE_KEY, np.array(device_ids, np.int64), 0.0) > 0


def require_label_confirmation(is_attacker: bool, metrics: Mapping[str, Any]) -> None:
    """Raise ValueError unless a client's `metrics` confirm that it followed its config."""
    if (actual := metrics.get(LABELS_METRIC_KEY)) != int(is_attacker):
        raise ValueError(
            f"an attack on labels requires the metric {LABELS_METRIC_KEY}={int(is_attacker)}, got {actual!r:.20}. "
            f"A client must change its labels if its config has {LABELS_CONFIG_KEY}=True, and report that as 1 or 0"
        )


def build_boost(attack: Attack, attacker_ids: NDArray) -> Boost:
    """Return the attack's power as an uplink applies it."""
    return Boost(attacker_ids, 10 ** (attack.boost_db / 20), attack.full_power)


def apply_attack(
    network: Network,
    scheme: Scheme,
    encoder: RoundEncoder,
    device_ids: Sequence[int],
    updates: Sequence,
    memory: Memory,
) -> tuple[list[Update | ValueError], Memory]:
    """Return `updates`, which are Updates or errors, with those of the attackers changed; and the next memory."""
    attack = network.attack
    assert attack
    refusal = ValueError("it sent an encoded update, but under an attack the server encodes")
    results = dict(zip(device_ids, updates, strict=True))
    results |= {device_id: refusal for device_id, update in results.items() if isinstance(update, EncodedUpdate)}
    vectors = {k: to_read_only(update.vector) for k, update in results.items() if isinstance(update, Update)}
    is_attacker = find_attackers(list(vectors), memory)
    round = open_namespace("attack", encoder.seed, encoder.round_number, list(compress(vectors, is_attacker)), memory)

    def get_honest_updates() -> list[NDArray]:
        if network.privacy:
            raise ValueError(
                f"privacy cannot combine with attack={type(attack).__name__}: it reads the honest devices' updates and "
                "sends them again, which would void their account; choose an attack that does not"
            )
        return list(compress(vectors.values(), ~is_attacker)) or list(vectors.values())

    attack_round = AttackRound(replace(round, entries=encoder.layout.entry_count), get_honest_updates)
    factor = 1.0 if scheme.uplink.applies_boosts else build_boost(attack, round.device_ids).amplitude
    for device_id in round.device_ids.tolist():
        with forbid_mutation(attack):
            vector = np.asarray(attack.change_update(vectors[device_id], device_id, attack_round))
        if vector.shape != vectors[device_id].shape or vector.dtype.kind not in "biuf":
            raise ValueError(
                f"{type(attack).__name__}.change_update must return the update's {len(vectors[device_id])} real "
                f"entries, got {vector.dtype} {vector.shape}"
            )
        results[device_id] = _replace_vector(results[device_id], vector, factor, encoder.layout)
    return list(results.values()), replace(memory, server=replace_namespace(memory.server, "attack", round.memory))


def _replace_vector(update: Update, vector: NDArray, factor: float, layout: Layout) -> Update | ValueError:
    with np.errstate(over="ignore"):
        vector = np.multiply(vector, factor, dtype=layout.dtype)
    try:
        changed = np.array([compute_max_abs(vector[span]) > 0 for span in layout.slices.values()])
    except NotFiniteError as error:
        return error
    return replace(update, vector=vector, changed=changed)
