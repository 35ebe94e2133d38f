"""The strategy wrapper that users see."""

import inspect
import math
from annotationlib import Format
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from logging import INFO
from pathlib import Path
from typing import Any, overload, override

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import EvaluateIns, FitIns, Parameters, Scalar, log
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy as ClassicStrategy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result
from flwr.serverapp.strategy import Strategy as MessageStrategy

from floa_flower.flower.adapters.base import patch_attributes
from floa_flower.flower.adapters.classic import (
    ClassicAdapter,
    EvaluateFailures,
    EvaluateResults,
    FitFailures,
    FitResults,
)
from floa_flower.flower.adapters.compatibility import iter_strategies, validate_strategy
from floa_flower.flower.adapters.message import MessageAdapter
from floa_flower.flower.patches import find_classic_round_count
from floa_flower.flower.protocol.instruction import CONFIG_KEY
from floa_flower.flower.protocol.records import filter_records, parse_model
from floa_flower.flower.server.report import Report
from floa_flower.flower.server.server import Settings
from floa_flower.radio import Memory, Scheme
from floa_flower.radio.description import describe
from floa_flower.results.files import FAILED, FINISHED, OPEN, RUNNING
from floa_flower.results.recorder import Recorder
from floa_flower.rounds import (
    Attack,
    ChannelNoise,
    Defense,
    DeviceSelector,
    DigitalDownlink,
    Interference,
    Phone,
    RandomSelection,
)
from floa_flower.rounds.network import Network
from floa_flower.rounds.privacy import PRIVACY_NOTICE
from floa_flower.validation import require_choice, require_count, require_flag, require_instance, require_number

_MESSAGE_METHODS = ("summary", "configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")
_RECORDED_SETTINGS = ("bypass", "differences", "weighting", "optimize_bypassing")


class OverTheAir(MessageStrategy, ClassicStrategy):
    """Puts a simulated radio uplink under a strategy of either Flower API.

    The wrapped strategy sees only the mean that the server decodes, and what it returns is the next model. Its
    attributes can be read and set on this wrapper.

    Args:
        strategy: FedAvg, FedAdam or any other that needs only the weighted mean of the replies.
        scheme: The result of a recipe in `floa_flower.schemes`, or your own `Scheme`.
        seed: Determines sampling, fading and noise.
        output_dir: A new directory for the radio's and the app's metrics, which `floa-report` reads.
        label: The app's name in reports.
        selection: Chooses the nodes that train, in place of the strategy's uniform sample.
        computing: The devices' processors. Each reply must then have the metric `operations` or `computing-s`.
        downlink: The broadcast that starts each round. None is exact and free.
        deadline_s: A device that computes for longer does not transmit.
        attack: Changes the labels, the updates or the power of a fraction of the nodes.
        defense: Lets groups of nodes transmit separately, and combines the groups' means.
        interference: Adds to the noise at the server.
        privacy: Clips the updates, and accounts for the privacy that the simulated noise gives.
        bypass: Arrays to average exactly, by name (wildcards allowed) or index. Integer arrays and normalization
            statistics are recognized without it. An empty list declares that there are no others.
        statistics: "exact" sends normalization statistics as side information. "analog" adds them up in the air.
        frozen: Arrays that no client changes, named as in `bypass`, such as the base of a LoRA model. They are not
            sent and cost nothing. A reply that changes one is rejected.
        optimize_bypassing: None keeps the statistics and the arrays in `bypass` out of the wrapped strategy's
            optimizer. False keeps all bypassing arrays out, and True none, as in stock Flower.
        check_linearity: False declares that the strategy needs only the weighted mean, so that it gets no trials.
        step_schedule: Returns the factor on a majority vote's step, given the round number.
        differences: Whether clients return deltas, as SCAFFOLD's do. None verifies that they return models.
        weighting: "examples", or "equal" for a strategy that takes the plain mean.
        max_examples: A reply that claims more examples is rejected.
        readdress: Whether Flower's own node sampling depends on `seed` and the device ids, which makes partial
            participation repeatable. Nodes that a strategy selects itself are never changed.
        roll_call_timeout_s: Seconds to wait for new clients' device ids before sampling some of them.

    Raises:
        ValueError: If an argument is invalid, `strategy` needs single updates, or `output_dir` contains results.
    """

    _adapter: MessageAdapter | ClassicAdapter
    _recorder: Recorder

    def __init__(
        self,
        strategy: MessageStrategy | ClassicStrategy,
        scheme: Scheme,
        seed: int = 0,
        *,
        output_dir: str | Path | None = None,
        label: str | None = None,
        selection: DeviceSelector | None = None,
        computing: Phone | None = None,
        downlink: DigitalDownlink | None = None,
        deadline_s: float | None = None,
        attack: Attack | None = None,
        defense: Defense | None = None,
        interference: Interference | None = None,
        privacy: ChannelNoise | None = None,
        bypass: Collection[str | int] | None = None,
        statistics: str = "exact",
        frozen: Collection[str | int] = (),
        optimize_bypassing: bool | None = None,
        check_linearity: bool = True,
        step_schedule: Callable[[int], float] | None = None,
        differences: bool | None = None,
        weighting: str = "examples",
        max_examples: float = 1e8,
        readdress: bool = True,
        roll_call_timeout_s: float = 600.0,
    ) -> None:
        if not isinstance(strategy, MessageStrategy | ClassicStrategy) or isinstance(strategy, OverTheAir):
            raise ValueError(f"strategy must be a Flower strategy that OverTheAir does not wrap yet, got {strategy!r}")
        require_instance("scheme", scheme, Scheme)
        require_count("seed", seed, at_least=0)
        require_instance("label", label or "", str)
        require_choice("optimize_bypassing", optimize_bypassing, (None, True, False))
        require_flag("check_linearity", check_linearity)
        require_choice("differences", differences, (None, True, False))
        require_choice("weighting", weighting, ("examples", "equal"))
        require_number("max_examples", max_examples, above=0)
        require_number("roll_call_timeout_s", roll_call_timeout_s, above=0)
        validate_strategy(strategy)
        selection = RandomSelection() if selection is None else selection
        network = Network(
            selection, computing, downlink, deadline_s, attack, defense, interference, privacy, statistics
        )
        if network.has_policy and not readdress:
            raise ValueError(f"selection={selection!r} has no effect with readdress=False; remove one of them")
        patterns = [bypass] if isinstance(bypass, str) else None if bypass is None else list(bypass)
        checks = optimize_bypassing, check_linearity, step_schedule, differences
        frozen = [frozen] if isinstance(frozen, str) else list(frozen)
        settings = Settings(
            scheme, int(seed), patterns, *checks, weighting, max_examples, readdress, frozen, network=network
        )
        adapter_class = MessageAdapter if isinstance(strategy, MessageStrategy) else ClassicAdapter
        self._adapter = adapter_class(strategy, settings, roll_call_timeout_s)
        self._recorder = Recorder(output_dir, scheme, int(seed), label)

    @property
    def strategy(self) -> Any:
        """The wrapped strategy."""
        return self._adapter.strategy

    @property
    def scheme(self) -> Scheme:
        """The scheme that carries the updates."""
        return self._adapter.settings.scheme

    @property
    def report(self) -> Report:
        """The last round in full: each device's energy, and why any client was rejected."""
        return self._adapter.server.report

    @property
    def memory(self) -> Memory:
        """The server's memory, and that of the devices for which it encodes. Set it to resume after round 1."""
        return self._adapter.server.memory

    @memory.setter
    def memory(self, memory: Memory) -> None:
        self._adapter.server.memory = Memory.from_flat(memory.flatten())

    @property
    def stateful_device_ids(self) -> frozenset[int]:
        """The devices that store encoder memory themselves."""
        return frozenset(self._adapter.server.stateful_device_ids)

    def __repr__(self) -> str:
        return f"OverTheAir({self.strategy!r}, {self.scheme!r})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.strategy, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or hasattr(type(self), name):
            super().__setattr__(name, value)
        elif name in inspect.signature(OverTheAir).parameters and not hasattr(self.strategy, name):
            raise AttributeError(f"cannot set {name}={value!r} on an existing OverTheAir; pass it to the constructor")
        else:
            setattr(self.strategy, name, value)

    # The Message API.

    def start(self, *args: Any, **kwargs: Any) -> Result:
        """Run the wrapped strategy's own `start`, with its training rounds over the air.

        Args:
            *args: The arguments of that method: by default the grid, the initial arrays and the number of rounds.
            **kwargs: Its keyword arguments.

        Returns:
            Its result, whose training metrics include the radio's.

        Raises:
            ValueError: If the app cannot run over the air, a client is never usable, or no device is ever received.
        """
        adapter = self._message_adapter
        call = inspect.signature(self.strategy.start, annotation_format=Format.FORWARDREF).bind(*args, **kwargs)
        round_count = call.arguments.get("num_rounds")
        (complete_call := call.signature.bind(*args, **kwargs)).apply_defaults()
        adapter.round_count = complete_call.arguments.get("num_rounds")
        self.scheme.require_size(rounds=round_count or 1)
        if timeout := call.arguments.get("timeout"):
            adapter.query_timeout_s = min(timeout, adapter.query_timeout_s)
        if evaluate := call.arguments.get("evaluate_fn"):
            call.arguments["evaluate_fn"] = partial(self._evaluate_on_server, evaluate)
        original_methods = {name: vars(self.strategy).get(name) for name in _MESSAGE_METHODS}

        def call_wrapper(name: str, *args: Any, **kwargs: Any) -> Any:
            with patch_attributes(self.strategy, original_methods):
                return getattr(self, name)(*args, **kwargs)

        self._recorder.begin(RUNNING, round_count)
        previous_report = self.report
        with patch_attributes(self.strategy, {name: partial(call_wrapper, name) for name in _MESSAGE_METHODS}):
            result = self.strategy.start(*call.args, **call.kwargs)
        if self.report is previous_report and round_count != 0:
            raise ValueError(f"{type(self.strategy).__name__}.start never called configure_train, so no radio was used")
        self._finish_run()
        return result

    @override
    def summary(self) -> None:
        log(INFO, "\t├──> Over the air: %s", self.scheme)
        self.strategy.summary()

    @override
    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if not self._recorder.has_begun:
            self._recorder.begin(OPEN, None)
        messages = self._message_adapter.configure_train(server_round, arrays, config, grid)
        if server_round == 1 and self._recorder.directory:
            contents = {id(message.content): message.content for message in messages}.values()
            configs = (ChainMap(*filter_records(content, ConfigRecord).values()) for content in contents)
            entry_count = sum(math.prod(array.shape) for array in arrays.values())
            self._record_settings(configs, entry_count, len(list(grid.get_node_ids())), grid.run.override_config)
        return messages

    @override
    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        arrays, metrics = self._message_adapter.aggregate_train(server_round, replies)
        self._record_round(server_round, metrics)
        return arrays, metrics

    # The classic API.

    @override
    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        return self._classic_adapter.strategy.initialize_parameters(client_manager)

    @override
    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        if not self._recorder.has_begun:
            self._recorder.begin(RUNNING if (round_count := find_classic_round_count()) else OPEN, round_count)
        self._adapter.round_count = find_classic_round_count()
        pairs = self._classic_adapter.configure_fit(server_round, parameters, client_manager)
        if server_round == 1 and self._recorder.directory:
            entry_count = sum(tensor.size for tensor in parse_model(parameters).values())
            self._record_settings((ins.config for _, ins in pairs), entry_count, client_manager.num_available(), {})
        return pairs

    @override
    def aggregate_fit(
        self, server_round: int, results: FitResults, failures: FitFailures
    ) -> tuple[Parameters, dict[str, Scalar]]:
        parameters, metrics = self._classic_adapter.aggregate_fit(server_round, results, failures)
        self._record_round(server_round, metrics)
        if (round_count := find_classic_round_count()) == server_round:
            self._finish_run()
        elif round_count is None:  # The user's own loop calls, and any round may be its last.
            log(INFO, "%s", self._recorder.format_totals())
        return parameters, metrics

    @override
    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, dict[str, Scalar]] | None:
        if (result := self.strategy.evaluate(server_round, parameters)) is not None:
            self._recorder.add_metrics(server_round, {**result[1], "loss": result[0]})
        return result

    # Both APIs have these two methods, with different arguments.

    @overload
    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]: ...
    @overload
    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]: ...
    @override
    def configure_evaluate(self, server_round: int, *args: Any, **kwargs: Any) -> Any:
        return self._adapter.configure_evaluate(server_round, *args, **kwargs)

    @overload
    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None: ...
    @overload
    def aggregate_evaluate(
        self, server_round: int, results: EvaluateResults, failures: EvaluateFailures
    ) -> tuple[float | None, dict[str, Scalar]]: ...
    @override
    def aggregate_evaluate(self, server_round: int, *args: Any, **kwargs: Any) -> Any:
        result = self._adapter.aggregate_evaluate(server_round, *args, **kwargs)
        self._adapter.linearity_check.require_no_late_reads()
        metrics = {**result[1], "loss": result[0]} if isinstance(result, tuple) else result
        self._recorder.add_metrics(server_round, metrics, "eval_")
        return result

    @property
    def _message_adapter(self) -> MessageAdapter:
        if not isinstance(self._adapter, MessageAdapter):
            raise ValueError("start() requires a strategy from flwr.serverapp.strategy, got a classic one")
        return self._adapter

    @property
    def _classic_adapter(self) -> ClassicAdapter:
        if not isinstance(self._adapter, ClassicAdapter):
            raise ValueError(
                "the classic server requires a strategy from flwr.server.strategy; call start() on this one"
            )
        return self._adapter

    def _evaluate_on_server(self, evaluate: Callable, server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        metrics = evaluate(server_round, arrays)
        self._recorder.add_metrics(server_round, metrics)
        return metrics

    def _record_settings(
        self, configs: Iterable[Mapping[str, Any]], entry_count: int, node_count: int, run_config: Mapping[str, Any]
    ) -> None:
        """Record the strategy's settings, and the entries that all of the first round's `configs` share."""
        first, *others = [*configs] or [{}]
        outer, *inner = ({"_target_": type(s).__name__, **vars(s)} for s in iter_strategies(self.strategy))
        self._recorder.add_settings(
            strategy=outer | {f"inner_{index}": settings for index, settings in enumerate(inner)},
            settings={name: getattr(self._adapter.settings, name) for name in _RECORDED_SETTINGS}
            | {"nodes": node_count, "frozen": self._adapter.settings.frozen or None}
            | {name: describe(role) for name, role in vars(self._adapter.settings.network).items() if role != "exact"},
            train_config={k: v for k, v in first.items() if k != CONFIG_KEY and all(c.get(k) == v for c in others)},
            run_config=run_config,
            model={"entries": entry_count},
        )

    def _record_round(self, server_round: int, metrics: Mapping[str, Any]) -> None:
        report = self.report
        powers_mw = (
            dict(zip(report.device_ids, report.radio.device_power_mw.tolist(), strict=True)) if report.radio else {}
        )
        self._recorder.add_round(server_round, report.to_row(), powers_mw)
        app_metrics = {name: value for name, value in metrics.items() if not name.startswith("radio-")}
        self._recorder.add_metrics(server_round, app_metrics, "train_")

    def _finish_run(self) -> None:
        if self.report.epsilon is not None:
            log(INFO, "The highest epsilon is %.4g. This %s", self.report.epsilon, PRIVACY_NOTICE)
        log(INFO, "%s", self._recorder.format_totals())
        self._recorder.set_status(FAILED)  # It stands if a check raises.
        self._adapter.linearity_check.require_no_late_reads()
        self._adapter.server.finish_run()
        self._recorder.set_status(FINISHED)
