"""Generates the rays of fixed groups of device ids, and caches them for the process."""

from functools import lru_cache
from types import ModuleType
from typing import Protocol

import numpy as np

from floa_flower.channels.base import GROUP_SIZE, MAX_DEVICES
from floa_flower.channels.rays import Rays
from floa_flower.channels.sionna_runtime import seed_sionna
from floa_flower.radio.randomness import Round, create_generator


class RayModel(Protocol):
    """A hashable model that generates rays with Sionna."""

    def __hash__(self) -> int: ...

    def _generate_rays(self, tr38901: ModuleType, round: Round) -> Rays: ...


def get_group_rays(model: RayModel, round: Round) -> Rays:
    """Return the rays of the group that contains the devices of `round`. Device k has the index `k % GROUP_SIZE`."""
    return generate_group_rays(model, round.seed, int(round.device_ids[0]) // GROUP_SIZE)


@lru_cache(maxsize=MAX_DEVICES // GROUP_SIZE)
def generate_group_rays(model: RayModel, seed: int, group_index: int) -> Rays:
    """Generate the rays of a whole group. Sionna's draws depend on its batch, so the batch is always the same."""
    device_ids = group_index * GROUP_SIZE + np.arange(GROUP_SIZE)
    with seed_sionna(int(create_generator(seed, "sionna", group_index).integers(2**63))) as tr38901:
        return model._generate_rays(tr38901, Round(seed, 0, device_ids))
