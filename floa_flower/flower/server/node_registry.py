"""Stable device ids for Flower's node ids, which change in every run, and seeded sampling by device id."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import count
from logging import WARNING
from typing import Any

import numpy as np
from flwr.common import log

from floa_flower.radio.randomness import Round
from floa_flower.rounds.policies import draw_sample

_QUERY_BATCH_SIZE = 128  # Clients without the mod answer with a whole model each.
_NOT_REPEATABLE = (
    "Some clients report no partition-id, so this run is not repeatable. To fix that, use "
    "ClientApp(..., mods=[over_the_air_mod]) on nodes whose config has a partition-id."
)


class NodeRegistry:
    """Maps nodes to device ids. A node that reports no id gets the lowest free one."""

    def __init__(self) -> None:
        self.device_ids: dict[Any, int] = {}
        self._reporting_nodes: set[Hashable] = set()
        self._has_anonymous_nodes = False

    def register_nodes(self, answers: Mapping[Any, int | None], other_nodes: Sequence[Hashable] = ()) -> None:
        """Record the ids in `answers`, and assign one to every answering node and `other_nodes` that has none."""
        if not answers and all(map(self.device_ids.__contains__, other_nodes)):
            return
        claims = {node: device_id for node, device_id in answers.items() if device_id is not None}
        self._reporting_nodes.update(claims)
        claimed_ids = set(claims.values())
        evicted = [
            n for n, device_id in self.device_ids.items() if device_id in claimed_ids and n not in self._reporting_nodes
        ]
        self.device_ids.update(claims)
        used_ids = set(self.device_ids.values())
        free_ids = (device_id for device_id in count() if device_id not in used_ids)
        for node in dict.fromkeys([*evicted, *(n for n in [*answers, *other_nodes] if n not in self.device_ids)]):
            self.device_ids[node] = next(free_ids)
        if not self._has_anonymous_nodes and not self._reporting_nodes.issuperset(answers):
            self._has_anonymous_nodes = True
            log(WARNING, _NOT_REPEATABLE)

    def query_device_ids(
        self, nodes: Sequence[Any], query: Callable[[Sequence[Any]], Mapping[Any, int | None]]
    ) -> None:
        """Register the new `nodes` by `query`. One is asked first, in case clients have no id to report."""
        pending = [node for node in nodes if node not in self.device_ids]
        while pending and (self._reporting_nodes or not self._has_anonymous_nodes):
            size = _QUERY_BATCH_SIZE if self.device_ids else 1
            self.register_nodes(query(pending[:size]), pending[:size])
            pending = pending[size:]

    def sample_nodes(self, nodes: Sequence[Any], size: int, seed: int, round: int, purpose: str) -> list[Any]:
        """Return a uniform sample that depends only on the seed, the round, `purpose` and the device ids."""
        self.register_nodes({}, nodes)
        device_ids = np.array([self.device_ids[node] for node in nodes])
        return [nodes[index] for index in draw_sample(Round(seed, round, device_ids), size, purpose)]
