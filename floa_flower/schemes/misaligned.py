"""The misaligned paper's scheme and baselines, and `joint_lmmse`, on the misaligned uplink.

The paper's baselines have no power limit, and its aligned baselines no fading. `keep_limit=False` reproduces that.
"""

from dataclasses import replace
from typing import Unpack

from floa_flower.radio import Analog, Channel, Encoder, Interleaved, Link, LinkSettings, NoFading, Scheme
from floa_flower.radio.misaligned import AlignedSample, Lmmse, MaximumLikelihood, MisalignedUplink, Receiver
from floa_flower.radio.misaligned.transceivers import FullInversion, JointDesign, MmseDesign, Unequalized
from floa_flower.schemes.components import wrap_recipe
from floa_flower.validation import require_choice, require_flag

RECEIVERS: dict[str, Receiver] = {
    "ml": MaximumLikelihood(),
    "lmmse": Lmmse(unit_gain=False),
    "lmmse_unit_gain": Lmmse(unit_gain=True),
}
_UNFADED = Channel(NoFading())


@wrap_recipe
def sca(
    *,
    antennas: int = 5,
    packet_length: int = MisalignedUplink.packet_length,
    max_delay: float = MisalignedUplink.max_delay,
    solver: str = JointDesign.solver,
    receiver: str = "ml",
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build the misaligned paper's scheme: pre-equalizers and a receive combiner designed jointly for each packet.

    Args:
        antennas: The number of receive antennas.
        packet_length: The number of complex symbols in a packet.
        max_delay: The delay of the last device, in symbol periods, in [0, 1).
        solver: "multistart", or "algorithm1" for the paper's solver, which requires cvxpy.
        receiver: "ml", "lmmse" or "lmmse_unit_gain".
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    radio_link = Link.of(**link)
    design = JointDesign(radio_link.power_mw, solver)
    uplink = MisalignedUplink(design, _get_receiver(receiver), antennas, packet_length, max_delay, link=radio_link)
    return Scheme(encoder or Analog(), uplink)


@wrap_recipe
def joint_lmmse(
    *,
    antennas: int = 5,
    packet_length: int = MisalignedUplink.packet_length,
    max_delay: float = MisalignedUplink.max_delay,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build SCA's variant for a low SNR: interleaving, unit-gain LMMSE and a transceiver adapted to the noise.

    Args:
        antennas: The number of receive antennas.
        packet_length: The number of complex symbols in a packet.
        max_delay: The delay of the last device, in symbol periods, in [0, 1).
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    radio_link = Link.of(**link)
    design = MmseDesign(radio_link.power_mw, radio_link.noise_mw)
    uplink = MisalignedUplink(design, Lmmse(unit_gain=True), antennas, packet_length, max_delay, link=radio_link)
    return Scheme(encoder or Interleaved(), uplink)


@wrap_recipe
def aligned_ml(
    *,
    packet_length: int = MisalignedUplink.packet_length,
    max_delay: float = MisalignedUplink.max_delay,
    receiver: str = "ml",
    keep_limit: bool = True,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build the single-antenna baseline with channel inversion and maximum-likelihood estimation.

    Args:
        packet_length: The number of complex symbols in a packet.
        max_delay: The delay of the last device, in symbol periods, in [0, 1).
        receiver: "ml", "lmmse" or "lmmse_unit_gain".
        keep_limit: If False, there is no power limit and no fading, as in the paper.
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    uplink = _build_uplink(_get_receiver(receiver), packet_length, max_delay, keep_limit, Link.of(**link))
    return Scheme(encoder or Analog(), uplink)


@wrap_recipe
def aligned_sample(
    *,
    packet_length: int = MisalignedUplink.packet_length,
    max_delay: float = MisalignedUplink.max_delay,
    keep_limit: bool = True,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build the single-antenna baseline with channel inversion that uses one aligned sample per symbol period.

    Args:
        packet_length: The number of complex symbols in a packet.
        max_delay: The delay of the last device, in symbol periods, in [0, 1).
        keep_limit: If False, there is no power limit and no fading, as in the paper.
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    uplink = _build_uplink(AlignedSample(), packet_length, max_delay, keep_limit, Link.of(**link))
    return Scheme(encoder or Analog(), uplink)


@wrap_recipe
def unequalized_ml(
    *,
    packet_length: int = MisalignedUplink.packet_length,
    max_delay: float = MisalignedUplink.max_delay,
    receiver: str = "ml",
    keep_limit: bool = True,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build the single-antenna baseline with maximum-likelihood estimation and no pre-equalization.

    Args:
        packet_length: The number of complex symbols in a packet.
        max_delay: The delay of the last device, in symbol periods, in [0, 1).
        receiver: "ml", "lmmse" or "lmmse_unit_gain".
        keep_limit: If False, there is no power limit, as in the paper.
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    radio_link = Link.of(**link)
    design = Unequalized(_get_power_limit(radio_link, keep_limit))
    uplink = MisalignedUplink(design, _get_receiver(receiver), 1, packet_length, max_delay, link=radio_link)
    return Scheme(encoder or Analog(), uplink)


@wrap_recipe
def synchronous(
    *,
    packet_length: int = MisalignedUplink.packet_length,
    keep_limit: bool = True,
    encoder: Encoder | None = None,
    **link: Unpack[LinkSettings],
) -> Scheme:
    """Build the single-antenna baseline with full channel inversion and no delays.

    Args:
        packet_length: The number of complex symbols in a packet.
        keep_limit: If False, there is no power limit, as in the paper.
        encoder: Replaces the default encoder.
        **link: The power, noise, bandwidth and channel. See `LinkSettings`.

    Returns:
        The scheme.

    Raises:
        ValueError: If a setting is unknown, invalid, or incompatible with another.
    """
    radio_link = Link.of(**link)
    design = FullInversion(_get_power_limit(radio_link, keep_limit))
    uplink = MisalignedUplink(design, AlignedSample(), 1, packet_length, 0.0, link=radio_link)
    return Scheme(encoder or Analog(), uplink)


def _build_uplink(receiver: Receiver, length: int, max_delay: float, keep_limit: bool, link: Link) -> MisalignedUplink:
    if not keep_limit:
        # carrier_index has no effect without a timing offset, which this check rejects.
        if replace(link.channel, carrier_index=None) not in (Channel(), _UNFADED):
            raise ValueError(f"keep_limit=False sets h = b = 1, so it cannot combine with {link.channel}")
        link = replace(link, channel=_UNFADED)
    design = FullInversion(_get_power_limit(link, keep_limit))
    return MisalignedUplink(design, receiver, 1, length, max_delay, link=link)


def _get_power_limit(link: Link, keep_limit: bool) -> float | None:
    require_flag("keep_limit", keep_limit)
    return link.power_mw if keep_limit else None


def _get_receiver(name: str) -> Receiver:
    require_choice("receiver", name, RECEIVERS)
    return RECEIVERS[name]
