"""Attacks, the jammer and BEV, against closed forms."""

from dataclasses import dataclass

import numpy as np
import pytest

from floa_flower import schemes
from floa_flower.radio import Channel, Memory, PathLoss, Round
from floa_flower.rounds import Alie, Attack, GaussianNoise, Interference, Jammer, SignFlip
from floa_flower.rounds.attackers import choose_attackers, find_attackers
from tests.rounds.harness import FLAT, draw_updates, run_roles

UPDATES = draw_updates(10, 64)
CENTRED = np.tile([1.0, -1, -1, 1], (10, 16)) * np.repeat(np.arange(1, 9), 8)  # Equal, with no mean in any packet.


@pytest.mark.parametrize("name", ["ideal", "baa", "cotaf", "bev", "aligned_ml", "sca", "beamforming"])
@pytest.mark.parametrize(("count", "amplitude"), [(2, 1), (2, 4), (3, 10), (5, 1)])
def test_negating_devices_scale_the_mean_of_equal_updates(name, count, amplitude):
    options = {"max_delay": 0.5} if name in ("aligned_ml", "sca") else {}
    scheme = getattr(schemes, name)(noise_mw=0.0, channel=FLAT, **options)
    result = run_roles(scheme, CENTRED, attack=SignFlip(fraction=count / 10, boost_db=20 * np.log10(amplitude)))
    expected = CENTRED[0] * (10 - count - amplitude * count) / 10
    np.testing.assert_allclose(result.radio.estimate, expected, atol=1e-6)
    assert result.radio.mse == pytest.approx(np.mean((expected - CENTRED[0]) ** 2))


@pytest.mark.parametrize("name", sorted({*schemes.__all__} - {"ideal", "digital"}))
def test_a_boost_multiplies_only_the_attackers_power(name):
    scheme = getattr(schemes, name)(snr_db=10, free_side_information=True)
    plain, boosted = (run_roles(scheme, UPDATES, attack=Attack(fraction=0.3, boost_db=db)) for db in (0, 20))
    factors = np.where(np.isin(range(10), boosted.attacker_ids), 100, 1)
    np.testing.assert_allclose(boosted.radio.device_energy_j, factors * plain.radio.device_energy_j)
    assert len(boosted.attacker_ids) == 3 and (boosted.radio.estimate != plain.radio.estimate).any()


def test_a_boost_overturns_a_vote():
    scheme = schemes.obda(noise_mw=0.0, channel=FLAT, step=1.0)
    for boost_db, sign in ((12, 1), (12.1, -1)):  # Two attackers equal eight others at four times the amplitude.
        estimate = run_roles(scheme, CENTRED, attack=SignFlip(boost_db=boost_db)).radio.estimate
        np.testing.assert_array_equal(estimate, sign * np.sign(CENTRED[0]))


def test_noise_is_white_and_at_full_power():
    updates = draw_updates(5, 20_000) * 3
    result = run_roles(schemes.cotaf(noise_mw=0.0, channel=FLAT), updates, attack=GaussianNoise())
    (attacker,) = result.attacker_ids
    noise = 5 * result.radio.estimate - np.delete(updates, attacker, axis=0).sum(axis=0)
    assert result.radio.device_power_mw[attacker] == pytest.approx(10)
    assert noise.var() == pytest.approx(9 / 0.223, rel=0.04) and abs(np.corrcoef(noise, updates[attacker])[0, 1]) < 0.03


def test_alie_shifts_the_honest_mean_against_which_the_error_is_measured():
    result = run_roles(schemes.ideal(), UPDATES, attack=Alie(fraction=0.3, deviations=2))
    honest = np.delete(UPDATES, result.attacker_ids, axis=0)
    np.testing.assert_allclose(result.radio.estimate, honest.mean(axis=0) - 0.3 * 2 * honest.std(axis=0))
    assert result.radio.mse == pytest.approx(np.mean((0.6 * honest.std(axis=0)) ** 2))


def test_attackers_are_an_exact_nested_and_uniform_choice():
    def draw_mask(fraction, seed):
        return find_attackers(range(100), choose_attackers(Attack(fraction=fraction), seed, range(100), Memory()))

    assert [draw_mask(fraction, 0).sum() for fraction in (0, 0.29, 0.295, 1 - 1e-12)] == [0, 29, 29, 99]
    assert (draw_mask(0.1, 3) <= draw_mask(0.3, 3)).all()
    assert np.mean([draw_mask(0.3, seed) for seed in range(400)], axis=0) == pytest.approx(0.3, abs=0.1)


def test_devices_that_join_late_keep_the_fraction_and_change_no_role():
    memory, masks = Memory(), []
    for count in (5, 6, 23, 50):
        memory = choose_attackers(Attack(), 1, range(count), memory)
        masks.append(find_attackers(range(count), memory))
    assert [mask.sum() for mask in masks] == [1, 1, 4, 10] and all((masks[-1][: len(m)] == m).all() for m in masks)


def test_an_interference_has_memory():
    class Ramp(Interference):
        def draw_power_mw(self, link, round):
            round.memory["power"] = round.memory.get("power", 0) + 1
            return float(round.memory["power"])

    scheme, memory, errors = schemes.cotaf(noise_mw=0.0, channel=FLAT), None, []
    for number in (1, 2, 3):
        result = run_roles(scheme, UPDATES, round_number=number, memory=memory, interference=Ramp())
        memory, errors = result.memory, [*errors, result.radio.predicted_mse]
    assert np.divide(errors, errors[0]) == pytest.approx([1, 2, 3])


def test_an_attack_keeps_its_memory_and_an_overflow_is_rejected():
    @dataclass(frozen=True)
    class Replay(Attack):
        def change_update(self, update, device_id, attack_round):
            return 1e300 ** (attack_round.round.number == 3) * attack_round.round.memory.setdefault("first", update)

    memory, results = None, []
    for number in (1, 2, 3):
        options = {"round_number": number, "memory": memory, "attack": Replay(fraction=0.1)}
        results.append(run_roles(schemes.ideal(), UPDATES * (number == 1), **options))
        memory = results[-1].memory
    np.testing.assert_allclose(results[1].radio.estimate, UPDATES[results[0].attacker_ids[0]] / 10)
    assert list(results[2].rejected) == results[0].attacker_ids


@pytest.mark.parametrize("name", sorted({*schemes.__all__} - {"ideal"}))
def test_a_jammer_adds_its_received_power_to_the_noise_of_every_scheme(name):
    recipe, channel = getattr(schemes, name), Channel(path_loss=PathLoss(2, reference_m=10))
    jammer = Jammer(power_dbm=20, distance_m=50, has_fading=False)
    jammed = run_roles(recipe(noise_mw=0.5, channel=channel), UPDATES, interference=jammer).radio
    noisy = run_roles(recipe(noise_mw=4.5, channel=channel), UPDATES).radio
    np.testing.assert_allclose(jammed.estimate, noisy.estimate, atol=1e-9)
    assert jammed.symbols == pytest.approx(noisy.symbols)


def test_a_jammer_at_the_cell_edge_has_a_rayleigh_fade():
    link = schemes.baa(channel=Channel(path_loss=PathLoss(2, reference_m=10))).link
    powers = np.array([Jammer(20).draw_power_mw(link, Round(0, number, np.arange(1))) for number in range(4000)])
    assert (powers.mean(), np.mean(powers > 1)) == pytest.approx((1, np.exp(-1)), rel=0.06)


def test_bev_weights_devices_by_their_amplitudes_at_full_power():
    scheme, gains = schemes.bev(noise_mw=0.0), []
    for number in range(1, 301):
        result = run_roles(scheme, CENTRED, round_number=number, attack=SignFlip(fraction=0.3))
        amplitudes = np.sqrt(10) * np.abs(Channel().draw(Round(0, number, np.arange(10)), range(1)).gains.ravel())
        gains.append(amplitudes.sum() * result.radio.estimate[0] / CENTRED[0, 0])
        assert gains[-1] == pytest.approx(amplitudes.sum() - 2 * amplitudes[result.attacker_ids].sum())
        np.testing.assert_allclose(result.radio.device_power_mw, 10)
    assert np.mean(gains) == pytest.approx((10 - 2 * 3) * np.sqrt(np.pi * 10) / 2, rel=0.06)


def test_an_attacker_has_power_in_reserve_under_inversion_and_none_under_bev():
    for recipe, has_reserve in ((schemes.bev, False), (schemes.cotaf, True)):
        results = [
            run_roles(recipe(), CENTRED, attack=SignFlip(fraction=0.4, full_power=flag)) for flag in (False, True)
        ]
        assert np.allclose(*(result.radio.estimate for result in results)) != has_reserve


def test_bev_keeps_the_limit_for_each_device_or_for_their_mean():
    updates = UPDATES * np.arange(1, 11)[:, None]
    limited_mw, pooled_mw = (
        schemes.bev(keep_limit=flag, free_side_information=True).aggregate(updates).device_power_mw
        for flag in (True, False)
    )
    assert (limited_mw.max(), pooled_mw.mean()) == pytest.approx((10, 10)) and pooled_mw.max() > 20


@dataclass(frozen=True)
class Truncation(Attack):
    def change_update(self, update, device_id, attack_round):
        return update[1:]


@pytest.mark.parametrize(
    ("build_roles", "message"),
    [
        (lambda: {"attack": SignFlip(fraction=1)}, "fraction must be a finite number of at least 0 and below 1, got 1"),
        (lambda: {"attack": Alie(fraction=-0.1)}, "fraction must be"),
        (lambda: {"attack": SignFlip(fraction=0.05)}, "less than one of the 10 connected"),
        (lambda: {"attack": Truncation()}, r"must return the update's 64 real entries, got float64 \(63,\)"),
        (lambda: {"interference": Jammer()}, "cannot combine with esn0_db=10"),
        (lambda: {"interference": Jammer}, "interference must be an instance of Interference"),
    ],
)
def test_bad_input_is_refused(build_roles, message):
    with pytest.raises(ValueError, match=message):
        run_roles(schemes.baa(esn0_db=10), UPDATES, **build_roles())
