"""The `privacy` role: its settings, what it refuses, and each device's epsilon."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from floa_flower.parameters.layout import Layout
from floa_flower.radio import AlignedUplink, Memory, PerfectAlignment, PowerRule, Scheme
from floa_flower.radio.memory import Arrays, split_namespaces
from floa_flower.rounds.device_table import read_values
from floa_flower.rounds.encoding import EncodedUpdate
from floa_flower.rounds.gaussian_account import compute_epsilon
from floa_flower.validation import require_count, require_number

LOSS_KEY, PLAN_KEY = "mu squared", "planned rounds"  # In the role's memory.
PRIVACY_NOTICE = (
    "epsilon describes the simulated link, whose noise follows the seed: it protects nobody in a deployment"
)


@dataclass(frozen=True)
class ChannelNoise:
    """Differential privacy from the receiver's noise, after Liu and Simeone (2021).

    Devices clip their payloads, and the received amplitude follows from `clip_norm` alone. Epsilon bounds what the
    server can tell between a device's payloads and zeros. It describes the simulated link, whose noise follows the
    seed, and protects nobody in a deployment.

    Args:
        clip_norm: The bound on a payload's Euclidean norm. An analog payload is the update.
        delta: The delta of the account.
        epsilon: If set, devices lower their power so that no device's epsilon exceeds it.
        rounds: The number of rounds over which `epsilon` is spent. None is the run's.

    Raises:
        ValueError: If an argument is invalid.
    """

    clip_norm: float = 1.0
    delta: float = 1e-5
    epsilon: float | None = None
    rounds: int | None = None

    def __post_init__(self) -> None:
        require_number("clip_norm", self.clip_norm, at_least=1e-12, at_most=1e12)
        require_number("delta", self.delta, at_least=1e-100, below=1)
        if self.epsilon is not None:
            require_number("epsilon", self.epsilon, at_least=1e-6, at_most=1e12)
        if self.rounds is not None:
            require_count("rounds", self.rounds)
            if self.epsilon is None:
                raise ValueError(f"the privacy's rounds={self.rounds} has no effect without an epsilon; set one")

    def compute_epsilons(self, memory: Memory, device_ids: ArrayLike) -> NDArray[np.float64]:
        """Compute what each device has spent so far.

        Args:
            memory: The server's memory, as `OverTheAir.memory` returns it.
            device_ids: (devices,) ids.

        Returns:
            (devices,) epsilons at `delta`. A device that has never transmitted has 0.
        """
        losses, indices = np.unique(
            read_values(_get_arrays(memory), LOSS_KEY, np.asarray(device_ids), 0.0), return_inverse=True
        )
        return np.array([compute_epsilon(mu, self.delta) for mu in np.sqrt(losses).tolist()])[indices]


def compute_max_epsilon(privacy: ChannelNoise, memory: Memory) -> float:
    """Return the highest epsilon of any device."""
    return compute_epsilon(float(np.max(_get_arrays(memory).get(LOSS_KEY, 0))) ** 0.5, privacy.delta)


def plan_rounds(privacy: ChannelNoise, round_count: int | None, round_number: int, memory: Memory) -> ChannelNoise:
    """Return `privacy` with its `rounds`. Raise ValueError unless its epsilon lasts for this round and the run."""
    if privacy.epsilon is None:
        return privacy
    rounds = int(_get_arrays(memory).get(PLAN_KEY, 0)) or privacy.rounds or round_count
    if not rounds:
        raise ValueError(f"epsilon={privacy.epsilon} requires the number of rounds; pass rounds= to ChannelNoise")
    if (round_count := max(round_count or 0, round_number)) > rounds:
        raise ValueError(
            f"epsilon={privacy.epsilon} cannot be met in {round_count} rounds: it is spent over {rounds}. "
            f"Start a run with the privacy's rounds={round_count}"
        )
    return replace(privacy, rounds=rounds)


def require_private_scheme(privacy: ChannelNoise, scheme: Scheme) -> None:
    """Raise ValueError unless the server receives only a noisy sum, at an amplitude that the clipping can set."""
    uplink, subject = scheme.uplink, f"privacy cannot combine with scheme={scheme.name}"
    remedy = "use cotaf, paa, rotated, a_dsgd, low_rank or blind, with any encoder"
    if not scheme.link.noise_mw:
        raise ValueError(f"{subject}: its link has no noise, so no epsilon can be met")
    if scheme.link.esn0_db is not None:
        raise ValueError(f"{subject} under esn0_db, whose noise depends on the data; set snr_db or noise_mw instead")
    if privacy.epsilon and (error := scheme.link.channel.estimation_error):
        raise ValueError(
            f"epsilon={privacy.epsilon} cannot be met with estimation_error={error}: devices do not know the amplitude "
            "at which they are received; remove one of them"
        )
    if not isinstance(uplink, AlignedUplink) or type(uplink).transmit is not AlignedUplink.transmit:
        raise ValueError(f"{subject}: the account covers one aligned sum, and not {type(uplink).__name__}; {remedy}")
    if type(uplink.power_rule).draw_fades is not PowerRule.draw_fades:
        raise ValueError(f"{subject}: the account covers the link's gains, and its power rule adds others; {remedy}")
    if uplink.needs_signs:
        raise ValueError(f"{subject}: a vote has no magnitude to clip; {remedy}")
    if type(uplink.alignment) is not PerfectAlignment:
        raise ValueError(
            f"{subject}: its {type(uplink.alignment).__name__} depends on side information about the devices' data, "
            f"which gets no noise and would void the account; {remedy}"
        )


def require_private_updates(layout: Layout, updates: Sequence[EncodedUpdate]) -> None:
    """Raise ValueError if a device sends the server anything beside its payload."""
    if layout.roles.bypassing:
        raise ValueError(
            f"privacy cannot combine with the arrays {list(layout.roles.bypassing)[:5]}, which bypass the radio, get "
            "no noise and would void the account; use a model without them, as with GroupNorm instead of BatchNorm"
        )
    if names := sorted({name for update in updates for name in update.metrics}):
        raise ValueError(
            f"privacy cannot combine with the encoder's metrics {names[:5]}, which reach the server's components with "
            "no noise and would void the account; remove them"
        )


def build_selector_error(selector: object, action: str) -> ValueError:
    """Return the error for a selector whose choice depends on the devices' data."""
    return ValueError(
        f"privacy cannot combine with selection={type(selector).__name__}: it {action}, which depends on their data "
        "and would void the account; select by the channel or at random"
    )


def _get_arrays(memory: Memory) -> Arrays:
    return split_namespaces(memory.server)[0]["privacy"]
