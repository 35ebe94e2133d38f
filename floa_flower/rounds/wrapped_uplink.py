"""The base of the uplinks that a role puts around a scheme's own."""

from dataclasses import dataclass
from typing import override

import numpy as np
from numpy.typing import NDArray

from floa_flower.radio import Round, Uplink


@dataclass(frozen=True)
class WrappedUplink(Uplink):
    """Delegates everything but `transmit` to `inner`. `link` must be that of `inner`."""

    inner: Uplink

    @override
    def blocked(self, round: Round) -> NDArray[np.bool_]:
        return self.inner.blocked(round)

    @override
    def count_pilots(self, entries: int) -> tuple[int, bool]:
        return self.inner.count_pilots(entries)

    @property
    @override
    def receive_antennas(self) -> int:
        return self.inner.receive_antennas

    @property
    @override
    def power_limit(self) -> str:
        return self.inner.power_limit

    @property
    @override
    def needs_signs(self) -> bool:
        return self.inner.needs_signs

    @property
    @override
    def applies_boosts(self) -> bool:
        return self.inner.applies_boosts
