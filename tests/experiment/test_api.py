import multiprocessing
import os
import random
import warnings

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as stock
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

from floa_flower import InProcessGrid, schemes
from floa_flower.experiment import RunError, read_runs, run, sweep
from floa_flower.experiment.config.compose import compose_config
from floa_flower.experiment.data import datasets, partitions
from floa_flower.experiment.runtime.backends.client_app import client_app
from floa_flower.experiment.runtime.server_app import serve
from tests.radio.parts import Counting, TopK


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Net(nn.Sequential):
    def __init__(self, outputs=10, input_shape=(64,)):
        super().__init__(nn.Flatten(), nn.Linear(int(np.prod(input_shape)), 12), nn.Tanh(), nn.Linear(12, outputs))


SGD = lambda parameters, rate: torch.optim.SGD(parameters, rate)  # noqa: E731
ADAPTIVE = {"eta": 0.01, "beta_1": 0.9, "beta_2": 0.99, "tau": 1e-3}
CASES = {
    "": {},
    "optimizer=adam training.weight_decay=0.1": {
        "optimizer": lambda p, rate: torch.optim.Adam(p, rate, weight_decay=0.1),
        "rate": lambda _: 1e-3,
    },
    "optimizer=torch.optim.RMSprop +optimizer.alpha=0.9 training.momentum=0.5 training.learning_rate=0.003": {
        "optimizer": lambda p, rate: torch.optim.RMSprop(p, rate, alpha=0.9, momentum=0.5),
        "rate": lambda _: 0.003,
    },
    "optimizer=torch.optim.LBFGS +optimizer.max_iter=2": {
        "optimizer": lambda p, rate: torch.optim.LBFGS(p, rate, max_iter=2)
    },
    "schedule=cosine": {"rate": lambda round: 0.05 * (1 + np.cos(np.pi * (round - 1) / 4))},
    "schedule=step schedule.every=2": {"rate": lambda round: 0.1 if round <= 2 else 0.05},
    "strategy=fedavgm": {"strategy": lambda: stock.FedAvgM(fraction_evaluate=0, server_momentum=0.9)},
    "strategy=fedadam": {"strategy": lambda: stock.FedAdam(fraction_evaluate=0, **ADAPTIVE)},
    "strategy=fedyogi": {"strategy": lambda: stock.FedYogi(fraction_evaluate=0, **ADAPTIVE)},
    "strategy=fedprox strategy.proximal_mu=2": {
        "strategy": lambda: stock.FedProx(fraction_evaluate=0, proximal_mu=2.0)
    },
    "dataset=diabetes loss=mse": {
        "loss": lambda outputs, labels: nn.functional.mse_loss(outputs[:, 0], labels),
        "shape": (1, (10,)),
    },
}


@pytest.mark.parametrize("case", CASES)
def test_under_ideal_a_run_equals_torch_and_stock_flower(case):
    overrides = f"scheme=ideal devices=3 partition=dirichlet rounds=4 training.epochs=3 training.batch_size=null {case}"
    rows = run(*overrides.split(), "workers=1", model=Net, output_dir="out")

    reference, config, app = CASES[case], compose_config(overrides.split()), ClientApp()
    data, compute_loss = datasets.load_dataset(config), reference.get("loss", nn.functional.cross_entropy)
    partition = partitions.partition_samples(config, data.train)
    torch.manual_seed(0)
    model = Net(*reference.get("shape", ()))

    @app.train()
    def train(message, context):
        samples, settings = data.train[partition[context.node_config["partition-id"]]], message.content["config"]
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        starts = [parameter.detach().clone() for parameter in model.parameters()]
        optimizer = reference.get("optimizer", SGD)(
            model.parameters(), reference.get("rate", lambda _: 0.1)(settings["server-round"])
        )

        def run_closure():
            optimizer.zero_grad()
            distance = sum(((p - start) ** 2).sum() for p, start in zip(model.parameters(), starts, strict=True))
            loss = compute_loss(model(samples.inputs), samples.labels) + settings.get("proximal-mu", 0) / 2 * distance
            loss.backward()
            return loss

        for _ in range(3):
            optimizer.step(run_closure)
        reply = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(samples)})}
        return Message(RecordDict(reply), reply_to=message)

    strategy = reference.get("strategy", lambda: stock.FedAvg(fraction_evaluate=0))()
    with InProcessGrid(app, 3) as grid:
        model.load_state_dict(strategy.start(grid, ArrayRecord(model.state_dict()), 4).arrays.to_torch_state_dict())
    for name, array in np.load("out/model.npz").items():
        np.testing.assert_allclose(array, model.state_dict()[name], atol=3e-5)
    assert rows["loss"].iloc[-1] == pytest.approx(
        compute_loss(model(data.test.inputs), data.test.labels).item(), rel=1e-4
    )
    assert ("r2" in rows, "accuracy" in rows) == ("mse" in case, "mse" not in case)


def test_objects_equal_their_options_and_neither_they_nor_the_generators_change():
    torch.manual_seed(0)
    module, strategy, threads = Net(), stock.FedAvgM(server_momentum=0.9), torch.get_num_threads()
    before, python_state, torch_state = module[1].weight.clone(), random.getstate(), torch.get_rng_state()
    numpy_state = np.random.get_state()  # noqa: NPY002
    digits = datasets.digits()
    pair = [torch.utils.data.TensorDataset(part.inputs, part.labels) for part in digits.parts]
    from_objects = run("rounds=3", scheme=schemes.baa(snr_db=0), model=module, strategy=strategy, dataset=pair)
    from_overrides = run("rounds=3", "scheme=baa", "link.snr_db=0", "strategy=fedavgm", model=Net)
    assert (
        list(from_objects["loss"]) == list(from_overrides["loss"])
        and list(from_objects["round"]) == [1, 2, 3]
        and from_objects["scheme"][0] == "baa"
    )
    assert torch.equal(module[1].weight, before) and strategy.momentum_vector is None
    assert random.getstate() == python_state and torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state(), numpy_state)  # noqa: NPY002
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("uses_server_app", [False, True])
def test_training_is_single_threaded_and_restores_thread_counts_and_warning_filters(uses_server_app):
    def get_thread_counts():
        return [torch.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info())]

    def record_thread_counts(*_):
        counts_in_training.update(get_thread_counts())

    overrides, counts_in_training = ["rounds=1", "devices=1", "training.batch_size=null", "device=cpu"], set()
    run(*overrides)  # Imports add libraries and warning filters.
    with threadpool_limits(2), nn.modules.module.register_module_forward_hook(record_thread_counts):
        warnings.resetwarnings()
        counts = get_thread_counts()
        if uses_server_app:
            with InProcessGrid(client_app, 1) as grid:
                serve(grid, overrides)
        else:
            run(*overrides)
        assert get_thread_counts() == counts and 2 in counts and counts_in_training == {1} and not warnings.filters


def test_a_model_that_is_redefined_is_not_reused():
    def build_factory(hidden):
        def build_model():
            return nn.Sequential(nn.Flatten(), nn.Linear(64, hidden), nn.Linear(hidden, 10))

        return build_model

    assert (
        run("rounds=1", model=build_factory(2), output_dir="out")["symbols"][0]
        < run("rounds=1", model=build_factory(9))["symbols"][0]
    )
    with pytest.raises(RunError, match="the model has changed"):
        run("rounds=1", model=build_factory(9), output_dir="out")


def test_a_sweep_has_a_column_for_each_key_and_repeats_no_run(tmp_path):
    def build_top_k(fraction=0.2, **link):
        return schemes.baa(encoder=TopK(fraction), power_rule=Counting(), **link)

    overrides = "scheme=paa", "link.snr_db=-10,0", "rounds=2"
    rows = sweep(*overrides, "seed=0,1", scheme=build_top_k, model=Net, output_dir="s")
    final = rows[rows["round"] == 2].set_index(["scheme", "link.snr_db", "seed"])
    assert sorted(final.index) == [
        (name, snr, seed) for name in ("build_top_k", "paa") for snr in (-10, 0) for seed in (0, 1)
    ]
    single = run("rounds=2", "seed=1", "workers=2", scheme=build_top_k(snr_db=0), model=Net)
    assert final.loc["build_top_k", 0, 1]["loss"] == single["loss"][1] and single["rounds_seen"][1] == 2

    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("s/*/metrics.csv")}
    extended = sweep(*overrides, "seed=2,0,1", scheme=build_top_k, model=Net, output_dir="s")
    assert len(extended) == len(read_runs("s")) == 24 and all(
        path.stat().st_mtime_ns == time_ns for path, time_ns in modification_times.items()
    )


def test_evaluate_every_and_hold_control_evaluation_and_stopping():
    every, third = (run("scheme=ideal", "rounds=7", f"evaluate_every={value}", model=Net) for value in (1, 3))
    assert third["accuracy"].dropna().to_dict() == every["accuracy"][[2, 5, 6]].to_dict()
    first = int(every["round"][every["accuracy"] >= 0.3].min())
    assert len(run("scheme=ideal", "stop_at_accuracy=0.3", "hold=3", model=Net)) == first + 2


def test_a_users_annotations_may_name_what_only_a_type_checker_imports():
    def build_model(input_shape: Shape) -> Module:  # noqa: F821
        return Net(input_shape=input_shape)

    def build_scheme(cutoff: Gain = 0.5, **link):  # noqa: F821
        return schemes.paa(cutoff=cutoff, **link)

    assert run("rounds=1", model=build_model, scheme=build_scheme)["loss"][0] == run("rounds=1", model=Net)["loss"][0]


def test_a_scheme_may_contain_numpy_scalars():
    losses = [run("rounds=1", scheme=schemes.baa(snr_db=snr))["loss"][0] for snr in (3.0, np.float64(3))]
    assert losses[0] == losses[1]


def test_a_daemon_process_trains_without_workers(monkeypatch):
    expected = run("rounds=1")["loss"][0]
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert run("rounds=1", "workers=2")["loss"][0] == expected


def test_a_transform_augments_each_training_sample_independently_and_reproducibly():
    offsets = []

    def add_offset(image):
        offsets.append(offset := float(torch.randn(())) + np.random.rand())  # noqa: NPY002
        return image + offset

    one, two = (run("rounds=2", f"workers={count}", model=Net, transform=add_offset) for count in (1, 2))
    assert list(one["loss"]) == list(two["loss"]) != list(run("rounds=2", model=Net)["loss"])
    assert len(set(offsets[: 2 * 1437])) == 2 * 1437


def test_the_parent_trains_alone_if_a_fork_cannot(monkeypatch):
    """Simulate a machine with a GPU, where autograd fails in a fork after any backward pass in the parent."""
    expected, parent, backward = run("rounds=1", "device=cpu")["loss"][0], os.getpid(), torch.autograd.backward

    def run_backward_in_parent(*arguments, **options):
        if os.getpid() != parent:
            raise RuntimeError("autograd after a fork")
        backward(*arguments, **options)

    monkeypatch.setattr(torch.autograd, "backward", run_backward_in_parent)
    assert run("rounds=1", "device=cpu", "workers=2")["loss"][0] == expected
    assert sweep("rounds=1", "device=cpu", "workers=2", "seed=0,1")["loss"][0] == expected


def test_bad_input_gets_a_plain_message():
    class FailingNet(Net):
        def forward(self, inputs):
            return super().forward(inputs) if len(inputs) < 10 else 1 / 0

    for call, message in (
        (lambda: run("link.snr_db=0", scheme=schemes.paa()), "must be a recipe"),
        (lambda: run("link.block_symbols=9", scheme=schemes.paa()), "block_symbols"),
        (lambda: sweep("link.snr_db=0,9", "scheme.noise_mw=1"), "sweeping link.snr_db has no effect"),
        (lambda: run(rounds=3), "rounds= takes no object"),
        (lambda: run("rounds"), "expected key=value"),
        (lambda: run("dataset=diabetes", "loss=mse", model=lambda: Net(2, (10,))), "expected 1 outputs"),
        (lambda: run(model=FailingNet), "division by zero"),
    ):
        with pytest.raises(RunError, match=message):
            call()


class StatefulFedAvg(stock.FedAvg):
    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        self.last = arrays.to_torch_state_dict()
        return arrays, metrics


def build_noise_transform(size):
    return lambda image: image + size * torch.randn_like(image)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"model": Net()}, {"model": Net()}),
        ({"transform": nn.Dropout(0.1)}, {"transform": nn.Dropout(0.2)}),
        ({"transform": build_noise_transform(1)}, {"transform": build_noise_transform(2)}),
        ({"model": lambda: Net().append(nn.LeakyReLU(0.1))}, {"model": lambda: Net().append(nn.LeakyReLU(0.9))}),
        ({"strategy": StatefulFedAvg()}, {"strategy": StatefulFedAvg()}),
    ],
)
def test_a_run_is_not_resumed_with_other_objects_or_without_its_strategys_state(first, second):
    shared = {"model": Net, "output_dir": "out"}
    assert run("rounds=1", "workers=1", **shared | first).equals(run("rounds=1", "workers=1", **shared | first))
    with pytest.raises(RunError, match="cannot resume"):
        run("rounds=2", "workers=1", **shared | second)


def test_a_refused_resume_or_a_failing_run_leaves_a_sweep_intact(tmp_path):
    shared = {"model": Net, "output_dir": "s"}
    first = sweep("rounds=2", "workers=1", "devices=2,3", **shared)
    for change, message in (("rounds=1", "has completed 2"), ("devices=4", "the sweep has 2, 3")):
        with pytest.raises(RunError, match=message):
            sweep("resume=s", change, model=Net)
    assert sweep("resume=s", model=Net).equals(first)
    with pytest.raises(RunError, match=r"1 of 4 runs failed.*devices=5000"):
        sweep("rounds=3", "workers=1", "devices=5000,2,3,4", **shared)
    assert list(read_runs("s").groupby("devices").size()) == [3, 3, 3]
