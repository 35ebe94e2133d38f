"""Selection, costs and feedback under `OverTheAir`, in both Flower APIs."""

from dataclasses import dataclass

import numpy as np
import pytest
from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp.strategy import FedAvg

from floa_flower import OverTheAir, schemes
from floa_flower.radio import (
    Analog,
    Channel,
    Encoder,
    IdealUplink,
    Link,
    NoFading,
    Payload,
    Replay,
    Scheme,
    SparseProjection,
)
from floa_flower.rounds import AnalogDownlink, DigitalDownlink, Phone, RoundRobin
from tests.flower.harness import (
    APIS,
    MODEL,
    assert_same_model,
    build_client_app,
    build_stock_strategy,
    run_federation,
    train_toward_target,
)

both_apis = pytest.mark.parametrize("api", APIS)
both_encodings = pytest.mark.parametrize("encoding", ["mod", "server"])
FLAT = {
    "power_mw": 10.0,
    "noise_mw": 10 / 15,
    "channel": Channel(NoFading()),
    "bandwidth_hz": 1000.0,
}  # 4 bits per symbol.
DOWNLINK = {"power_dbm": 10 * np.log10(170), "excess_noise_db": 0.0, "receive_mw": 50.0}  # 8 bits per symbol.
ENTRIES = 67


def run_with(api, scheme, app=None, fraction=1.0, rounds=3, **roles):
    strategy = OverTheAir(build_stock_strategy(api, fraction=fraction), scheme, **roles)
    return run_federation(api, strategy, app or build_client_app(api), rounds=rounds)


def build_working_app(api, key="operations", scale=8e8, **options):
    return build_client_app(api, extra_metrics=lambda device: {key: scale * (1 + device)}, **options)


@both_apis
def test_a_rounds_latency_and_energy_match_a_hand_calculation(api):
    scheme = schemes.baa(cutoff=0.1, circuit_mw=30.0, pilot_symbols=2, **FLAT)
    roles = {"computing": Phone(1e9, spread=0), "downlink": DigitalDownlink(**DOWNLINK), "deadline_s": 0.35}
    row = {key[6:]: values[1] for key, values in run_with(api, scheme, build_working_app(api), **roles).metrics.items()}
    # Devices need 0.1 to 0.5 s at 0.1 W, so two of five are late. Each of the others sends two numbers at 4 symbols.
    expected = {
        "downlink-s": (downlink_s := ENTRIES * 16 / 8 / 1000),
        "downlink-j": 5 * 0.05 * downlink_s,
        "computing-s": 0.35,
        "computing-j": (computing_j := 0.1 * (0.1 + 0.2 + 0.3 + 2 * 0.35)),
        "pilot-s": 3 * 2 / 1000,
        "pilot-j": (pilot_j := 3 * 2 / 1000 * 0.04),
        "airtime-s": (ENTRIES + 3 * 2 * 4) / 1000,
        "late-devices": 2,
        "active-devices": 3,
        "latency-s": downlink_s + 0.35 + 0.006 + 0.091,
        "total-energy-j": 5 * 0.05 * downlink_s + computing_j + pilot_j + row["energy-j"],
    }
    assert {key: row[key] for key in expected} == pytest.approx(expected)


@both_apis
def test_late_devices_are_left_out_of_the_mean(api):
    app = build_working_app(api, "computing-s", 1.0)
    actual = run_with(api, schemes.ideal(), app, computing=Phone(), deadline_s=3.0)
    assert_same_model(actual.model, run_federation(api, build_stock_strategy(api), app, nodes=3).model, atol=1e-6)
    assert actual.metrics["radio-latency-s"] == [3.0] * 3


@pytest.mark.parametrize(
    ("app", "roles", "message"),
    [
        (build_working_app("message"), {"computing": Phone(), "deadline_s": 1e-3}, "no device meets deadline_s=0.001"),
        (None, {"computing": Phone()}, "requires the metric operations or computing-s"),
        (None, {"deadline_s": 1.0}, "computing is free"),
        (None, {"selection": RoundRobin(), "readdress": False}, "readdress=False"),
        (None, {"selection": "best_channel"}, "DeviceSelector"),
    ],
)
def test_an_invalid_setting_is_refused(app, roles, message):
    with pytest.raises(ValueError, match=message):
        run_with("message", schemes.baa(), app, **roles)


def test_a_strategy_that_chooses_its_own_nodes_cannot_have_a_selector():
    class FirstNode(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            return [Message(RecordDict({"arrays": arrays}), min(grid.get_node_ids()), MessageType.TRAIN)]

    with pytest.raises(ValueError, match="the strategy chooses its nodes itself"):
        run_federation(
            "message", OverTheAir(FirstNode(), schemes.baa(), selection=RoundRobin()), build_client_app("message")
        )


@both_apis
def test_only_the_selected_devices_train(api):
    trained = []

    def train(model, device):
        trained.append(device)
        return train_toward_target(model, device)

    run_with(api, schemes.ideal(), build_client_app(api, train), fraction=0.4, selection=RoundRobin())
    assert [sorted(trained[index : index + 2]) for index in range(0, len(trained), 2)] == [[0, 1], [2, 3], [0, 4]]


@pytest.mark.parametrize(("fraction", "numbers"), [(1.0, [0, 17, 17, 17, 17]), (0.4, [0, 17, 34, 51, 51])])
def test_a_digital_downlink_sends_what_its_listeners_have_missed(fraction, numbers):
    roles = {"downlink": DigitalDownlink(**DOWNLINK), "selection": RoundRobin()}
    metrics = run_with(
        "message", schemes.sketched(ratio=4, guard=False, cutoff=0.1, **FLAT), fraction=fraction, rounds=5, **roles
    ).metrics
    assert metrics["radio-downlink-s"] == pytest.approx(np.array(numbers) * 16 / 8 / 1000)


def test_the_guarded_sketch_adds_only_its_count_to_the_downlink():
    metrics = run_with(
        "message", schemes.sketched(ratio=4, **FLAT), rounds=20, downlink=DigitalDownlink(**DOWNLINK)
    ).metrics
    sum_counts = ENTRIES / np.array(metrics["radio-sketch-ratio"])
    assert metrics["radio-downlink-s"][1:] == pytest.approx((16 * sum_counts[:-1] + 32) / 8 / 1000)
    assert sum_counts.max() > sum_counts[0] == 17


def test_a_digital_downlink_sends_at_most_the_model():
    roles = {"downlink": DigitalDownlink(**DOWNLINK), "selection": RoundRobin()}
    metrics = run_with("message", schemes.baa(cutoff=0.1, **FLAT), fraction=0.4, **roles).metrics
    assert metrics["radio-downlink-s"][-1] == pytest.approx(ENTRIES * 16 / 8 / 1000)


@pytest.mark.parametrize(
    ("scheme", "slots", "pilots"),
    [("baa", 5, 5), ("blind", 1, 5), ("fsk_vote", 0, 0), ("digital", 5, 5), ("aligned_ml", 20, 20), ("ideal", 0, 0)],
)
def test_pilots_follow_the_channel_knowledge_of_the_scheme(scheme, slots, pilots):
    options = {"packet_length": 10} if scheme == "aligned_ml" else {}
    metrics = run_with(
        "message", getattr(schemes, scheme)(pilot_symbols=1, bandwidth_hz=1.0, **options), rounds=1
    ).metrics
    assert (metrics["radio-pilot-s"][0], metrics["radio-pilot-j"][0]) == pytest.approx((slots, 0.01 * pilots))


@both_apis
@both_encodings
def test_the_noise_of_an_analog_downlink_has_its_variance_and_does_not_return(api, encoding):
    copies = []

    def keep_model(model, _):
        copies.append(np.concatenate(list(model.values()), axis=None))
        return model

    scheme, app = Scheme(Analog(), IdealUplink(link=Link(**FLAT))), build_client_app(api, keep_model, encoding=encoding)
    outcome = run_with(api, scheme, app, rounds=30, downlink=AnalogDownlink(**DOWNLINK))
    assert_same_model(outcome.model, MODEL)
    clean = np.concatenate(list(MODEL.values()), axis=None)
    assert np.mean((np.array(copies[-150:]) - clean) ** 2) == pytest.approx(np.mean(clean**2) / 255, rel=0.05)
    assert outcome.metrics["radio-downlink-s"][0] == 34 / 1000


@dataclass(frozen=True)
class FeedbackProbe(Encoder):
    size: int = 1

    def encode(self, update, sender):
        sender.memory["has trained"] = True
        sender.metrics.update(delivered=sender.was_delivered, heard=sender.broadcast.get("round", [0])[0])
        assert sender.shapes == ((6, 10), (7,))
        return Payload(update)

    def decode(self, received, round):
        round.broadcast["round"] = np.full(self.size, round.number, np.int8)
        return received


@both_apis
@both_encodings
def test_encoders_learn_the_broadcast_and_whether_they_were_delivered(api, encoding, tmp_path):
    np.save(tmp_path / "gains.npy", [[1, 1, 1, 1, 1], [1e-3, 1e-3, 1, 1, 1], [1e-3, 1, 1, 1, 1], [1, 1, 1, 1, 1]])
    scheme = schemes.baa(encoder=FeedbackProbe(), cutoff=0.1, channel=Channel(Replay(tmp_path / "gains.npy")))
    metrics = run_with(api, scheme, build_client_app(api, encoding=encoding), rounds=4).metrics
    assert metrics["radio-heard"] == [0, 1, 2, 3] and metrics["radio-delivered"] == [1, 1, 0.6, 0.8]


@both_apis
@pytest.mark.parametrize(("has_encoded", "expected"), [(True, 0.8), (False, 1)])
def test_a_failed_device_is_undelivered_only_if_it_had_encoded(api, has_encoded, expected):
    calls = []

    def fail_once(message, context, call_next):
        calls.append(context.node_config["partition-id"])
        if calls[-1] == 0 and calls.count(0) == 2:
            if has_encoded:
                call_next(message, context)
            raise OSError("the connection was lost")
        return call_next(message, context)

    scheme = schemes.baa(encoder=FeedbackProbe(), cutoff=0.1, **FLAT)
    metrics = run_with(api, scheme, build_client_app(api, mods=[fail_once]), rounds=4).metrics
    assert metrics["radio-delivered"] == [1, 1, expected, 1]


def test_the_downlink_carries_the_broadcast_up_to_a_limit():
    scheme = schemes.baa(encoder=FeedbackProbe(100), cutoff=0.1, **FLAT)
    metrics = run_with("message", scheme, downlink=DigitalDownlink(**DOWNLINK)).metrics
    assert metrics["radio-downlink-s"][1] == pytest.approx((ENTRIES * 16 + 100 * 8) / 8 / 1000)
    with pytest.raises(ValueError, match=r"round\.broadcast may contain 67108864 bytes"):
        run_with("message", schemes.baa(encoder=FeedbackProbe(2**26 + 1)))


@pytest.mark.parametrize("resend", [True, False])
def test_a_dsgd_sends_a_silenced_payload_again(resend, tmp_path):
    np.save(tmp_path / "gains.npy", [[1e-3], [1], [1], [1]])
    encoder, channel = SparseProjection(1, 0.5, resend=resend), Channel(Replay(tmp_path / "gains.npy"))
    scheme, memory, total = schemes.a_dsgd(encoder=encoder, noise_mw=0.0, channel=channel), None, 0
    update = np.arange(1.0, 9)
    for number in range(1, 5):
        result = scheme.aggregate([update * (number == 1)], round=number, memory=memory)
        memory, total = result.memory, total + result.estimate
    np.testing.assert_allclose(total, update * (resend | (update < 5)), atol=1e-9)


def test_a_rejected_device_pays_for_its_computing():
    def train(model, device):
        return {name: tensor * np.float32("nan" if device == 4 else 0.9) for name, tensor in model.items()}

    app = build_working_app("message", "computing-s", 1.0, train=train)
    assert run_with("message", schemes.baa(), app, rounds=1, computing=Phone()).metrics["radio-computing-s"] == [5]
