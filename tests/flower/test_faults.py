import io
import logging
import re
import threading
from copy import copy

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from hypothesis import given, settings
from hypothesis import strategies as st

from floa_flower import InProcessGrid, OverTheAir, schemes
from floa_flower.flower.protocol import records, wire
from floa_flower.flower.protocol.records import filter_records
from floa_flower.parameters.classification import classify_tensors
from floa_flower.parameters.layout import Layout
from floa_flower.parameters.matching import match_arrays
from floa_flower.radio import Analog, Levels, MagnitudeScaledSigns
from floa_flower.rounds.encoding import RoundEncoder
from tests.flower.harness import (
    APIS,
    MODEL,
    ShuffledGrid,
    assert_same_model,
    build_client_app,
    build_record,
    build_stock_strategy,
    run_federation,
    run_over_the_air,
    train_toward_target,
)

SCHEME = schemes.paa(cutoff=0.05)


def apply_on_device_4(fault):
    return lambda model, device: fault(model) if device == 4 else train_toward_target(model, device)


def build_corrupting_mod(change):
    """A mod that rewrites the bytes of device 4's first array."""

    def mod(message, context, call_next):
        reply = call_next(message, context)
        if context.node_config["partition-id"] == 4:
            (record,) = filter_records(reply.content, ArrayRecord).values()
            name, array = next(iter(record.items()))
            record[name] = Array(array.dtype, array.shape, array.stype, change(array.data))
        return reply

    return mod


def build_oversized_header(_):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)})
    return header.getvalue() + bytes(8)


def build_pickled_array(_):
    stream = io.BytesIO()
    np.save(stream, np.full((6, 10), None))
    return stream.getvalue()


def clear_arrays(message, context, call_next):
    reply = call_next(message, context)
    if context.node_config["partition-id"] == 4:
        next(iter(filter_records(reply.content, ArrayRecord).values())).clear()
    return reply


TRAIN_TO_NAN = apply_on_device_4(lambda model: {name: value * np.nan for name, value in model.items()})
TRAIN_TO_OTHER_SHAPE = apply_on_device_4(lambda model: {name: value.ravel()[:1] for name, value in model.items()})
FAULTS = {
    "raises": ({"train": apply_on_device_4(lambda model: 1 / 0)}, "division by zero"),
    "nan, packed": ({"train": TRAIN_TO_NAN}, "not finite"),
    "nan, plain": ({"train": TRAIN_TO_NAN, "encoding": "server"}, "not finite"),
    "huge": ({"train": apply_on_device_4(lambda model: {k: v + 1e30 for k, v in model.items()})}, "not finite"),
    "shape, packed": ({"train": TRAIN_TO_OTHER_SHAPE}, "(1,)"),
    "shape, plain": ({"train": TRAIN_TO_OTHER_SHAPE, "encoding": "server"}, "(1,)"),
    "no arrays": ({"mods": [clear_arrays]}, "arrays differ"),
    "truncated": ({"mods": [build_corrupting_mod(lambda data: data[:-3])]}, "bytes"),
    "empty": ({"mods": [build_corrupting_mod(lambda data: b"")]}, "truncated"),
    "version": ({"mods": [build_corrupting_mod(lambda data: data[:4] + b"\x63" + data[5:])]}, "version is 99"),
    "late": ({"mods": [build_corrupting_mod(lambda data: data[:12] + b"\x00" + data[13:])]}, "late"),
    "oversized header": (
        {"mods": [build_corrupting_mod(build_oversized_header)], "encoding": "server"},
        "header claims",
    ),
    "pickle": ({"mods": [build_corrupting_mod(build_pickled_array)], "encoding": "server"}, "not numbers"),
    "negative weight": ({"examples": lambda device: -5 if device == 4 else 10 + device}, "got -5"),
    "absurd weight": (
        {"examples": lambda device: 10**15 if device == 4 else 10 + device},
        "number of examples",
    ),
}
INCOMPATIBLE = ("shape, packed", "shape, plain", "no arrays", "version")


def assert_rejected(api, outcome):
    assert outcome.metrics["radio-rejected-replies"] == [1, 1, 1]
    assert_same_model(outcome.model, run_over_the_air(api, SCHEME, nodes=4).model)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("fault", INCOMPATIBLE)
def test_an_incompatible_client_stops_the_run(api, fault):
    options, reason = FAULTS[fault]
    for round_count in (1, 5):
        with pytest.raises(ValueError, match=rf"would ignore their data.*{re.escape(reason)}"):
            run_over_the_air(api, SCHEME, build_client_app(api, **options), rounds=round_count)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("fault_round", [1, 2])
def test_one_incompatible_reply_is_only_rejected(api, fault_round):
    rounds = iter(range(1, 4))

    def train(model, device):
        return (
            TRAIN_TO_OTHER_SHAPE(model, device)
            if device == 4 and next(rounds) == fault_round
            else train_toward_target(model, device)
        )

    outcome = run_over_the_air(api, SCHEME, build_client_app(api, train))
    assert outcome.metrics["radio-rejected-replies"] == [number == fault_round for number in (1, 2, 3)]


@pytest.mark.parametrize("api", APIS)
def test_a_client_with_ten_invalid_replies_and_no_valid_one_stops_the_run(api):
    assert (
        sum(
            run_over_the_air(api, SCHEME, build_client_app(api, TRAIN_TO_NAN), rounds=9).metrics[
                "radio-rejected-replies"
            ]
        )
        == 9
    )
    with pytest.raises(ValueError, match=r"would ignore their data.*not finite"):
        run_over_the_air(api, SCHEME, build_client_app(api, TRAIN_TO_NAN), rounds=10)


def test_sampled_clients_of_another_rank_stop_the_run():
    def train(model, device):
        return train_toward_target(model, device) | (
            {"weight": np.ones((3, 10), np.float32)} if device % 4 == 0 else {}
        )

    with pytest.raises(ValueError, match="would ignore their data"):
        run_over_the_air("message", SCHEME, build_client_app("message", train), nodes=200, fraction=0.05, rounds=4)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("fault", sorted(FAULTS.keys() - INCOMPATIBLE))
def test_an_invalid_reply_is_rejected_logged_and_counted(api, fault, caplog):
    options, reason = FAULTS[fault]
    with caplog.at_level(logging.WARNING, "flwr"):
        assert_rejected(api, run_over_the_air(api, SCHEME, build_client_app(api, **options)))
    assert reason in caplog.text


def test_a_client_that_times_out_is_rejected():
    release = threading.Event()
    app = build_client_app("message", apply_on_device_4(lambda model: release.wait()))

    class ReleasingGrid(InProcessGrid):
        def __exit__(self, *details):
            release.set()
            super().__exit__(*details)

    assert_rejected("message", run_over_the_air("message", SCHEME, grid=ReleasingGrid(app, 5, workers=8), timeout=1))


def test_a_message_that_timed_out_in_the_queue_is_never_trained():
    release, trained = threading.Event(), []
    app = build_client_app("message", lambda model, device: (trained.append(device), release.wait(), model)[-1])
    with InProcessGrid(app, 5) as grid:
        build_stock_strategy("message").start(grid, build_record(MODEL), 1, timeout=0.1)
        release.set()
        trained.clear()
        build_stock_strategy("message").start(grid, build_record(MODEL), 1)
    assert len(trained) <= 6 and set(trained) == set(range(5))  # The first may have begun late.


def test_an_app_that_polls_can_match_each_reply_to_its_message():
    with InProcessGrid(build_client_app("message"), 3) as grid:
        sent = list(build_stock_strategy("message").configure_train(1, build_record(MODEL), ConfigRecord(), grid))
        keys, replies = grid.push_messages(sent), []
        while len(replies) < 3:
            replies += grid.pull_messages(keys)
    nodes = {message.metadata.message_id: message.metadata.dst_node_id for message in sent}
    assert {reply.metadata.reply_to_message_id: reply.metadata.src_node_id for reply in replies} == nodes
    assert list(nodes) == keys


class TamperingGrid(ShuffledGrid):
    def __init__(self, tamper):
        super().__init__(build_client_app("message", encoding="server"), 5, seed=0)
        self._tamper = tamper

    def send_and_receive(self, messages, *, timeout=None):
        replies = sorted(super().send_and_receive(messages), key=lambda reply: reply.content["report"]["partition-id"])
        return replies and self._tamper(replies)


def test_a_client_that_answers_twice_is_rejected():
    assert_rejected(
        "message", run_over_the_air("message", SCHEME, grid=TamperingGrid(lambda replies: [*replies, replies[4]]))
    )


def test_a_plain_reply_from_an_earlier_round_is_rejected():
    def add_stale(replies):
        stale = Message(content=replies[0].content, metadata=copy(replies[0].metadata))
        stale.metadata.group_id = "0"
        return [stale, *replies]

    outcome = run_over_the_air("message", SCHEME, grid=TamperingGrid(add_stale))
    assert outcome.metrics["radio-rejected-replies"] == [1, 1, 1]
    assert_same_model(outcome.model, run_over_the_air("message", SCHEME).model)


def test_a_client_cannot_take_over_anothers_id():
    rounds = iter(range(3))

    def impersonate(replies):
        if next(rounds) == 2:
            replies[4].content["report"]["partition-id"] = 0
        return replies[::-1]

    strategy = OverTheAir(build_stock_strategy("message"), SCHEME)
    outcome = run_federation("message", strategy, None, grid=TamperingGrid(impersonate))
    assert strategy.report.device_ids == [0, 1, 2, 3] and "partition-id 0" in strategy.report.faults[0]
    assert outcome.metrics["loss"][2] == pytest.approx(np.average(range(4), weights=range(10, 14)))


def test_mismatched_metrics_do_not_stop_a_round():
    def add_metric(replies):
        replies[0].content["report"] = MetricRecord({"num-examples": 10, "partition-id": 0, "loss": [1.0, 2.0]})
        return replies

    assert_same_model(
        run_over_the_air("message", SCHEME, grid=TamperingGrid(add_metric)).model,
        run_over_the_air("message", SCHEME).model,
    )


@pytest.mark.parametrize("api", APIS)
def test_a_metric_too_large_to_average_leaves_its_reply_out(api):
    def add_huge_metric(message, context, call_next):
        reply = call_next(message, context)
        if context.node_config["partition-id"] == 4:
            reply.content["report" if api == "message" else "fitres.metrics"]["loss"] = 10**400
        return reply

    assert_rejected(api, run_over_the_air(api, SCHEME, build_client_app(api, mods=[add_huge_metric])))


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("encoding", ["mod", "server"])
def test_a_negative_variance_is_rejected(api, encoding):
    model = MODEL | {"running_mean": np.zeros(3), "running_var": np.ones(3), "num_batches_tracked": np.array(0)}

    def train(sent, device):
        return (
            sent
            | train_toward_target(dict(list(sent.items())[:2]), device)
            | {list(sent)[3]: np.full(3, -100.0 if device == 4 else 2)}
        )

    outcome = run_over_the_air(api, SCHEME, build_client_app(api, train, encoding=encoding), model=model)
    assert outcome.metrics["radio-rejected-replies"] == [1, 1, 1] and (outcome.model["running_var"] == 2).all()


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("encoding", ["mod", "server"])
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"train": lambda model, _: {name: value.T.ravel()[:3] for name, value in model.items()}}, r"\(3,\)"),
        ({"train": lambda model, _: model | {"extra": np.ones(2)}}, "arrays differ"),
        ({"train": lambda model, _: {name: value * np.nan for name, value in model.items()}}, "not finite"),
        ({"train": lambda model, _: 1 / 0}, "division by zero"),
        ({"examples": lambda _: 0}, "no examples"),
    ],
)
def test_a_run_in_which_no_reply_is_usable_stops_with_the_cause(api, encoding, options, named):
    with pytest.raises(ValueError, match=f"no reply was usable.*{named}"):
        run_over_the_air(api, SCHEME, build_client_app(api, encoding=encoding, **options))


def test_a_strategy_that_accepts_no_failures_keeps_its_model():
    strategy = OverTheAir(build_stock_strategy("classic", accept_failures=False), SCHEME)
    assert_same_model(run_federation("classic", strategy, build_client_app("classic", TRAIN_TO_NAN)).model, MODEL)


GLOBAL = MODEL | {"running_var": np.ones(3, np.float16), "count": np.array(4)}
LAYOUT = Layout(GLOBAL, classify_tensors([GLOBAL]))
TRAINED = {name: records.serialize_array(value) for name, value in train_toward_target(GLOBAL, 1).items()}
EDITS = st.lists(
    st.tuples(st.integers(0, 700), st.integers(0, 4), st.binary(max_size=4) | st.just(b"\xff\xff\xff\x7f")),
    max_size=3,
)


def apply_edits(data, edits):
    for position, removed, inserted in edits:
        position %= len(data) + 1
        data = data[:position] + inserted + data[position + (removed or len(inserted)) :]
    return data


def read_packed(data):
    return wire.deserialize(wire.parse_header(data), data, LAYOUT)


def read_plain(tensors):
    trained = records.parse_model(tensors)
    match_arrays(trained, GLOBAL)
    return LAYOUT.compute_update(GLOBAL, {name: tensor.reshape(GLOBAL[name].shape) for name, tensor in trained.items()})


def encode_plain(tensors, encoder):
    return RoundEncoder(encoder, LAYOUT, 0, 1).encode_update(read_plain(tensors), 2, {})


def assert_valid(read):
    try:
        contribution = read()
    except ValueError:
        return
    payload = contribution.payload
    assert len(payload.values) == (-(-payload.length // 8) if payload.bits == 1 else payload.length) <= 80
    assert np.isfinite(payload.scale) and (contribution.probe is None or np.isfinite(contribution.probe).all())
    assert all(np.isfinite(values).all() for values in (payload.values, *contribution.bypassing))
    assert [tensor.shape for tensor in contribution.bypassing] == [(3,), ()]


@settings(max_examples=1500)
@given(st.sampled_from([Analog(), MagnitudeScaledSigns(), Levels(5), Levels(3000)]), EDITS)
def test_any_corruption_of_a_payload_is_rejected_or_harmless(encoder, edits):
    sent = encode_plain(TRAINED, encoder)
    data = wire.serialize(sent, LAYOUT, 1, 2)
    np.testing.assert_array_equal(read_packed(data).payload.values, sent.payload.values)
    assert_valid(lambda: read_packed(apply_edits(data, edits)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")
@settings(max_examples=1000)
@given(st.sampled_from(list(TRAINED)), EDITS)
def test_any_corruption_of_a_plain_array_is_rejected_or_harmless(name, edits):
    assert_valid(lambda: encode_plain(TRAINED | {name: apply_edits(TRAINED[name], edits)}, Analog()))
