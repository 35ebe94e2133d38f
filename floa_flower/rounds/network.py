"""The roles that act on every scheme, and the steps of a round before the devices train."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from floa_flower.radio import AlignedUplink, Memory, Round, Scheme, Uplink
from floa_flower.radio.memory import copy_arrays, copy_component, forbid_mutation, replace_namespace, split_namespaces
from floa_flower.rounds.attacks import Attack
from floa_flower.rounds.computing import Phone
from floa_flower.rounds.defenses import Defense, GroupedUplink
from floa_flower.rounds.downlink import DigitalDownlink
from floa_flower.rounds.interference import Interference, add_interference
from floa_flower.rounds.policies import RandomSelection
from floa_flower.rounds.privacy import ChannelNoise, build_selector_error, require_private_scheme
from floa_flower.rounds.private_uplink import PrivateUplink
from floa_flower.rounds.selection import Candidates, DeviceSelector, Schedule
from floa_flower.rounds.statistics import require_analog_uplink
from floa_flower.validation import require_choice, require_instance, require_number

_OPTIONAL_ROLES: dict[str, type] = {
    "computing": Phone,
    "downlink": DigitalDownlink,
    "attack": Attack,
    "defense": Defense,
    "interference": Interference,
    "privacy": ChannelNoise,
}


@dataclass(frozen=True)
class Network:
    """The arguments of `OverTheAir` that have these names. None is free of cost, or absent."""

    selection: DeviceSelector = field(default_factory=RandomSelection)
    computing: Phone | None = None
    downlink: DigitalDownlink | None = None
    deadline_s: float | None = None
    attack: Attack | None = None
    defense: Defense | None = None
    interference: Interference | None = None
    privacy: ChannelNoise | None = None
    statistics: str = "exact"

    def __post_init__(self) -> None:
        require_instance("selection", self.selection, DeviceSelector)
        for name, kind in _OPTIONAL_ROLES.items():
            if getattr(self, name) is not None:
                require_instance(name, getattr(self, name), kind)
        require_choice("statistics", self.statistics, ("exact", "analog"))
        if self.deadline_s is not None:
            require_number("deadline_s", self.deadline_s, above=0)
            if self.computing is None:
                raise ValueError(f"deadline_s={self.deadline_s} has no effect: computing is free; set computing too")
        if self.privacy and type(self.selection).observe is not DeviceSelector.observe:
            raise build_selector_error(self.selection, "observes the devices' energy")

    @property
    def has_policy(self) -> bool:
        """Whether the selection is other than a uniform sample, which any strategy's own choice may replace."""
        return type(self.selection) is not RandomSelection

    def is_exact(self, scheme: Scheme) -> bool:
        """Return True if the estimate is the exact weighted mean of the devices' own updates."""
        return scheme.is_exact and not (self.attack or self.defense)

    def apply_interference(self, uplink: Uplink, round: Round, memory: Memory) -> tuple[Uplink, Memory]:
        """Return `uplink` with the round's interference in its noise, and the next memory."""
        if not self.interference:
            return uplink, memory
        round = open_namespace("interference", round.seed, round.number, round.device_ids.tolist(), memory)
        uplink = add_interference(self.interference, uplink, round)
        return uplink, Memory(replace_namespace(memory.server, "interference", round.memory), memory.devices)

    def wrap_scheme(self, scheme: Scheme, uplink: Uplink) -> Scheme:
        """Return `scheme` on `uplink`, which `apply_interference` returned, under the privacy and the defense."""
        if self.privacy:
            require_private_scheme(self.privacy, scheme)
            assert isinstance(uplink, AlignedUplink)
            uplink = PrivateUplink(uplink, self.privacy, scheme.link.noise_mw, link=uplink.link)
        if self.defense:
            uplink = GroupedUplink(uplink, self.defense, link=uplink.link)
        return scheme if uplink is scheme.uplink else copy_component(scheme, uplink=uplink)

    def require_fit(self, scheme: Scheme) -> None:
        """Raise ValueError if a role cannot combine with `scheme`."""
        self.wrap_scheme(scheme, self.apply_interference(scheme.uplink, Round(0, 1, np.arange(1)), Memory())[0])
        if self.statistics == "analog":
            require_analog_uplink(scheme)


def open_namespace(namespace: str, seed: int, round_number: int, device_ids: Sequence[int], memory: Memory) -> Round:
    """Return the round for a role, with a copy of its memory. What it does to the fading's memory is discarded."""
    stored = split_namespaces(memory.server)[0]
    namespaces = {name: copy_arrays(stored[name]) for name in (namespace, "fading")}
    return Round(seed, round_number, np.array(device_ids, np.int64), namespaces=namespaces).select_namespace(namespace)


def schedule_devices(
    selector: DeviceSelector,
    scheme: Scheme,
    device_ids: Sequence[int],
    count: int,
    seed: int,
    round_number: int,
    memory: Memory,
) -> Schedule:
    """Let `selector` choose about `count` of the devices. Raise ValueError if its choice is not valid."""
    candidates = Candidates(
        open_namespace("selection", seed, round_number, sorted(device_ids), memory), count, scheme.uplink
    )
    candidates.device_ids.flags.writeable = False
    with forbid_mutation(selector):
        result = selector.select(candidates)
    try:
        selected = np.asarray(result)
    except ValueError:  # A ragged sequence.
        selected = np.zeros(0)
    subject = f"{type(selector).__name__}.select must return"
    if selected.ndim != 1 or not selected.size or selected.dtype.kind not in "iu":
        raise ValueError(f"{subject} one or more integer device ids, got {result!r:.80}")
    if (unknown := selected[~np.isin(selected, candidates.device_ids)]).size:
        raise ValueError(f"{subject} ids from candidates.device_ids, got the unknown {unknown[:10].tolist()}")
    if len(np.unique(selected)) < len(selected):
        raise ValueError(f"{subject} distinct ids, got repeated ones in {selected[:20].tolist()}")
    return Schedule(candidates, selected.tolist())
