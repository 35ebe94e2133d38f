"""Privacy from channel noise, against closed forms, Opacus, and the simulated signal itself."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.stats import norm

from floa_flower import schemes
from floa_flower.radio import Channel, Encoder, PathLoss, Payload, Round, SurfaceBeamforming
from floa_flower.rounds import Alie, ChannelNoise, EnergyBudget, GroupMedian, Jammer
from floa_flower.rounds.gaussian_account import compute_epsilon, compute_mu
from tests.rounds.harness import FLAT, draw_updates, run_roles

UPDATES = draw_updates(6, 40)


def run_rounds(scheme, privacy, rounds, updates=UPDATES, weights=None, **roles):
    results = []
    for number in range(1, rounds + 1):
        memory = results[-1].memory if results else None
        options = {"round_number": number, "memory": memory, "privacy": privacy}
        results.append(run_roles(scheme, updates, weights, **options, **roles))
    return results


def test_the_exact_account_is_below_the_published_bounds():
    # The received energy is 40 symbols of 10 mW, so the deviation is 10 times the sensitivity.
    scheme = schemes.cotaf(cutoff=1.0, channel=FLAT, noise_mw=200 * 400.0)
    epsilon = run_rounds(scheme, ChannelNoise(), 100)[-1].epsilon
    root = brentq(lambda x: np.sqrt(np.pi) * x * np.exp(x**2) - 1e5, 1, 10)
    bounds = 0.5 + 2 * root * np.sqrt(0.5), 0.5 + 2 * np.sqrt(0.5 * np.log(1e5))
    assert (epsilon, *bounds) == pytest.approx((4.3772, 4.9271, 5.2985), abs=1e-4)
    single = run_rounds(schemes.cotaf(cutoff=1.0, channel=FLAT, noise_mw=2 * 400.0), ChannelNoise(), 1)
    assert single[0].epsilon == pytest.approx(epsilon)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("multiplier", "steps", "delta"), [(10, 100, 1e-5), (4, 7, 1e-3), (30, 50, 1e-7)])
def test_opacus_agrees(multiplier, steps, delta):
    from opacus.accountants import PRVAccountant, RDPAccountant

    exact, renyi = PRVAccountant(), RDPAccountant()
    exact.history = renyi.history = [(multiplier, 1.0, steps)]
    epsilon = compute_epsilon(np.sqrt(steps) / multiplier, delta)
    assert epsilon <= exact.get_epsilon(delta, eps_error=0.01) <= epsilon + 0.021 and epsilon < renyi.get_epsilon(delta)


@given(st.floats(-6, 12), st.floats(-30, -0.5))
def test_mu_and_epsilon_solve_the_definition(log_epsilon, log_delta):
    epsilon, delta = 10**log_epsilon, 10**log_delta
    mu = compute_mu(epsilon, delta)
    assert compute_epsilon(mu, delta) == pytest.approx(epsilon, rel=1e-6)
    actual = norm.cdf(mu / 2 - epsilon / mu) - np.exp(epsilon + norm.logcdf(-mu / 2 - epsilon / mu))
    assert actual == pytest.approx(delta, rel=1e-3)


@pytest.mark.parametrize("name", ["cotaf", "paa", "rotated"])
@pytest.mark.parametrize("entries_per_symbol", [1, 2])
def test_the_account_is_the_measured_sensitivity_over_the_measured_noise(name, entries_per_symbol):
    channel, privacy = Channel(path_loss=PathLoss(), estimation_error=0.0), ChannelNoise(clip_norm=0.3)
    scheme = getattr(schemes, name)(channel=channel, snr_db=-20, cutoff=0.01, entries_per_symbol=entries_per_symbol)
    updates, weights = draw_updates(4, 2**15), [1, 2, 3, 4]
    result = run_roles(scheme, updates, weights, privacy=privacy)
    noise = run_roles(scheme, 0 * updates, weights, privacy=privacy).radio
    for device in range(4):
        zeroed = run_roles(scheme, updates * (np.arange(4) != device)[:, None], weights, privacy=privacy).radio
        mu = np.linalg.norm(result.radio.estimate - zeroed.estimate) / noise.estimate.std()
        expected = pytest.approx(compute_epsilon(mu, 1e-5), rel=0.03)
        assert privacy.compute_epsilons(result.memory, [device]) == expected
    assert result.radio.side_information == 0 and noise.active.all()


def test_only_updates_above_the_norm_are_clipped_and_the_amplitude_ignores_them():
    scheme, updates = schemes.cotaf(snr_db=20, channel=FLAT), UPDATES * np.geomspace(0.01, 10, 6)[:, None]
    result, noise = (run_roles(scheme, rows, privacy=ChannelNoise(2.0)) for rows in (updates, 0 * updates))
    clipped = updates * np.minimum(1, 2 / np.linalg.norm(updates, axis=1, keepdims=True))
    np.testing.assert_allclose(result.radio.estimate - noise.radio.estimate, clipped.mean(axis=0), atol=1e-12)
    assert result.epsilon == noise.epsilon and result.radio.max_power_mw <= 10


@pytest.mark.parametrize("roles", [{}, {"defense": GroupMedian(groups=3)}, {"interference": Jammer()}])
def test_power_turns_down_to_meet_the_target_and_a_silent_device_spends_nothing(roles):
    privacy, scheme = ChannelNoise(epsilon=3.0, rounds=12), schemes.cotaf(cutoff=0.7, channel=Channel(subcarriers=2))
    results = run_rounds(scheme, privacy, 12, weights=np.arange(1, 7), **roles)
    epsilons = np.array([np.zeros(6), *(privacy.compute_epsilons(result.memory, range(6)) for result in results)])
    np.testing.assert_array_equal(np.diff(epsilons, axis=0) > 0, [result.radio.active for result in results])
    assert 3 - 1e-6 < results[-1].epsilon == epsilons.max() <= 3


def test_a_target_is_spent_evenly_or_costs_nothing():
    scheme = schemes.cotaf(channel=FLAT, snr_db=-10)
    free, loose, tight = (
        run_rounds(scheme, ChannelNoise(epsilon=epsilon, rounds=epsilon and 4), 4) for epsilon in (None, 1e3, 1.0)
    )
    np.testing.assert_array_equal(free[-1].radio.estimate, loose[-1].radio.estimate)
    assert [compute_mu(result.epsilon, 1e-5) ** 2 for result in tight] == pytest.approx(
        np.arange(1, 5) / 4 * compute_mu(1.0, 1e-5) ** 2
    )


@pytest.mark.parametrize("epsilon", [1.0, 2.0])
def test_a_spent_target_is_refused(epsilon):
    scheme = schemes.cotaf(channel=FLAT)
    memory = run_rounds(scheme, ChannelNoise(epsilon=2.0, rounds=2), 2)[-1].memory
    with pytest.raises(ValueError, match="device 0 has already spent it"):
        run_roles(scheme, UPDATES, memory=memory, privacy=ChannelNoise(epsilon=epsilon, rounds=2))


def test_the_account_covers_all_antennas_and_not_a_jammers_noise():
    scheme, privacy = schemes.blind(antennas=3, noise_mw=500.0), ChannelNoise()
    gains = Channel().draw(Round(0, 1, np.arange(6)), range(1), 3).gains
    expected = [compute_epsilon(mu, 1e-5) for mu in np.sqrt(10 * 20 * np.sum(np.abs(gains) ** 2, axis=(1, 2)) / 250)]
    memory = run_roles(scheme, UPDATES, privacy=privacy, interference=Jammer(40)).memory
    np.testing.assert_allclose(privacy.compute_epsilons(memory, range(6)), expected)


@dataclass(frozen=True)
class NormReporter(Encoder):
    def encode(self, update, sender):
        sender.metrics["norm"] = np.linalg.norm(update)
        return Payload(update)


@pytest.mark.parametrize(
    ("scheme", "roles", "message"),
    [
        (schemes.baa(), {}, "CentredAlignment depends on side information"),
        (schemes.sketched(), {}, "side information"),
        (schemes.obda(), {}, "no magnitude to clip"),
        (schemes.digital(), {}, "not OrthogonalUplink"),
        (schemes.paa(power_rule=SurfaceBeamforming()), {}, "its power rule adds others"),
        (schemes.hierarchical(), {}, "not HierarchicalUplink"),
        (schemes.sca(), {}, "not MisalignedUplink"),
        (schemes.ideal(), {}, "no noise, so no epsilon can be met"),
        (schemes.cotaf(esn0_db=0), {}, "whose noise depends on the data"),
        (schemes.cotaf(channel=Channel(estimation_error=0.1)), {}, "cannot be met with estimation_error=0.1"),
        (schemes.cotaf(encoder=NormReporter()), {}, r"the encoder's metrics \['norm'\]"),
        (schemes.cotaf(), {"selection": EnergyBudget()}, "observes the devices' energy"),
        (schemes.cotaf(), {"attack": Alie()}, "reads the honest devices' updates"),
    ],
)
def test_what_would_void_the_account_is_refused(scheme, roles, message):
    with pytest.raises(ValueError, match=message):
        run_roles(scheme, UPDATES, privacy=ChannelNoise(epsilon=1.0, rounds=1), **roles)
