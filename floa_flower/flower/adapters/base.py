"""What the adapters of both Flower APIs share: seeded sampling, and the path from decoded mean to next model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import count
from logging import INFO, WARNING
from typing import Any, ClassVar

import numpy as np
from flwr.common import log
from numpy.typing import NDArray

from floa_flower.flower.adapters.compatibility import iter_strategies, validate_caller
from floa_flower.flower.adapters.delta_check import DeltaCheck
from floa_flower.flower.adapters.linearity_check import Aggregation, LinearityCheck, StrategyOutput, run_trial
from floa_flower.flower.adapters.optimizers import has_server_optimizer, rebase_optimizers
from floa_flower.flower.adapters.read_monitor import ReadMonitor
from floa_flower.flower.patches import override_sampling
from floa_flower.flower.protocol.instruction import Instruction
from floa_flower.flower.protocol.records import SerializedModel, parse_array, parse_model, serialize_array
from floa_flower.flower.server.node_registry import NodeRegistry
from floa_flower.flower.server.replies import Reply, read_device_ids
from floa_flower.flower.server.server import Server, Settings
from floa_flower.parameters import Model
from floa_flower.rounds.attackers import LABELS_CONFIG_KEY
from floa_flower.rounds.downlink import AnalogDownlink
from floa_flower.rounds.reconstruction import DecodedAggregate, is_close

type _SendQuery = Callable[[dict[str, Any], Sequence[Any]], list[Reply]]  # It takes a config and the nodes.


class StrategyAdapter(ABC):
    """Connects a wrapped strategy to the `server`. Subclasses translate the messages of one API.

    Attributes:
        registry: The device id of each node.
        streams: Further arrays that clients receive and update like the model's. The strategy never sees them.
        round_count: The run's number of rounds, if it is known.
        stream_updates: The decoded mean update of each of those that changed in the last round.
    """

    method_name: ClassVar[str]  # The method that aggregates training replies.
    no_metrics: ClassVar[dict[str, Any]]  # A metrics function that does nothing, under its attribute's name.

    def __init__(self, strategy: Any, settings: Settings, query_timeout_s: float) -> None:
        self.strategy, self.settings, self.query_timeout_s = strategy, settings, query_timeout_s
        settings.network.require_fit(settings.scheme)
        self.linearity_check = LinearityCheck(strategy, self.method_name)
        self.registry, self._delta_check = NodeRegistry(), DeltaCheck()
        self.server = Server(settings, self.registry)
        self.streams: Model = {}
        self.round_count: int | None = None
        self.stream_updates: Model = {}
        self._model: SerializedModel = {}
        if settings.weighting == "equal" and self._uses_flower_aggregation():
            raise ValueError(
                f'weighting="equal" requires a strategy that takes the plain mean, and {type(strategy).__name__} does '
                'not; use weighting="examples"'
            )

    @abstractmethod
    def _call_aggregate(
        self, replies: Sequence[Reply], models: Sequence[Model], monitor: ReadMonitor | None, is_mean: bool = False
    ) -> StrategyOutput:
        """Call the strategy on `replies`, with `models` as their arrays. With `is_mean`, one reply stands for all."""

    @abstractmethod
    def _call_metrics(
        self, replies: Sequence[Reply], models: Sequence[Model], monitor: ReadMonitor | None
    ) -> StrategyOutput:
        """Call only the strategy's metrics function."""

    def _can_metrics_read_arrays(self) -> bool:
        return False

    def _begin_round(
        self, round_number: int, model: SerializedModel, sent: Mapping[Any, SerializedModel]
    ) -> Instruction:
        validate_caller()
        self._delta_check.check_outgoing(next(iter(sent.values()), {}))
        self._model = model
        return self.server.begin_round(round_number, sent, self.round_count)

    def _prepare_training(
        self, round_number: int, list_nodes: Callable[[], Iterable[Any]], send_query: _SendQuery
    ) -> AbstractContextManager:
        """Return the context in which the strategy configures training. `send_query` asks nodes for their ids."""
        if round_number == 1 and self.server.round_number:  # A second run.
            self.server, self._delta_check = Server(self.settings, self.registry), DeltaCheck()
        if self.settings.network.attack:
            self._query_device_ids(round_number, nodes := list(list_nodes()), send_query)
            self.server.choose_attackers(nodes)
        return self._seed_sampling(round_number, send_query)

    def _query_device_ids(self, round_number: int, nodes: Sequence[Any], send_query: _SendQuery) -> None:
        validate_caller()
        config: dict[str, Any] = Instruction(self.settings.seed, round_number, is_id_query=True).to_config()
        if (attack := self.settings.network.attack) and attack.changes_labels:
            config[LABELS_CONFIG_KEY] = False  # A client without the mod answers by training.
        self.registry.query_device_ids(nodes, lambda batch: read_device_ids(send_query(config, batch)))

    def _seed_sampling(self, round_number: int, send_query: _SendQuery | None = None) -> AbstractContextManager:
        """Make Flower's sampling depend on the seed in the block. `send_query` is given for training only."""
        call_counter, seed, network = count(), self.settings.seed, self.settings.network
        needs_ids = bool(send_query) and (network.has_policy or isinstance(network.downlink, AnalogDownlink))

        def sample(nodes: Sequence[Any], size: int) -> list[Any]:
            if not 0 <= size <= len(nodes):
                raise ValueError(f"cannot sample {size} nodes: expected 0 to {len(nodes)}, the number connected")
            if size == 0 or (size == len(nodes) and not needs_ids):
                return list(nodes[:size])
            if send_query:
                self._query_device_ids(round_number, nodes, send_query)
            if send_query and network.has_policy:
                return self.server.select_nodes(nodes, size, round_number)
            purpose = ("train" if send_query else "evaluate") + " again" * next(call_counter)  # It seeds the draws.
            return self.registry.sample_nodes(nodes, size, seed, round_number, purpose)

        return override_sampling(sample) if self.settings.readdress else nullcontext()

    def _finish_round(
        self, round_number: int, replies: Sequence[Reply], errors: Mapping[Any, str], stale_replies: Sequence[str] = ()
    ) -> tuple[Model, dict[str, Any]]:
        """Return the next model, and the strategy's metrics with the radio's."""
        if round_number != self.server.round_number:
            raise RuntimeError(f"round {round_number} must be configured before it is aggregated")
        self.linearity_check.require_no_late_reads()
        decoded, accepted, weights = self.server.finish_round(replies, errors, stale_replies)
        self.stream_updates = (
            {name: u for name, u in decoded.updates.items() if name in self.streams} if decoded else {}
        )
        if decoded is None:
            model = parse_model(self._model)
            call = self._call_metrics if accepted else self._call_aggregate
            return model, call(accepted, [model] * len(accepted), None)[1] | self.server.report.to_metrics()
        if self.streams:
            decoded = decoded.rename({n: (n, t.shape) for n, t in decoded.mean.items() if n not in self.streams})
        settings = self.settings
        names = {None: self.server.roles.statistics, False: list(decoded.exact), True: []}[settings.optimize_bypassing]
        exempt = [] if settings.differences else [name for name in names if name in decoded.exact]
        rebase_optimizers(self.strategy, {name: decoded.mean[name] for name in exempt})
        may_be_deltas = settings.differences is None and bool(exempt or not settings.is_exact)
        if self._uses_flower_aggregation():
            arrays, metrics = self._aggregate_mean(accepted, decoded, weights)
        else:
            check_deltas = may_be_deltas and not has_server_optimizer(self.strategy)
            arrays, metrics = self._call_checked(
                partial(self._call_aggregate, accepted), decoded, weights, check_deltas
            )
        model = self._build_next_model(arrays, decoded, exempt)
        if may_be_deltas:
            self._delta_check.record_round(decoded, model)
        return model, metrics | self.server.report.to_metrics()

    def _uses_flower_aggregation(self) -> bool:
        """Return True if one reply with the mean can replace all. FaultTolerantFedAvg checks the reply count."""
        module = getattr(getattr(self.strategy, self.method_name), "__module__", "") or ""
        return (
            module.startswith("flwr.")
            and "fault_tolerant" not in module
            and self.method_name not in vars(self.strategy)
        )

    def _aggregate_mean(self, replies: Sequence[Reply], decoded: DecodedAggregate, weights: NDArray) -> StrategyOutput:
        self.server.log_once(INFO, "The channel adds the updates up, so the strategy receives 1 result")
        with patch_attributes(self.strategy, self.no_metrics):
            arrays, _ = self._call_aggregate(replies[:1], [decoded.mean], None, is_mean=True)
        if arrays is None:
            return None, {}
        if self._can_metrics_read_arrays():
            return arrays, self._call_checked(partial(self._call_metrics, replies), decoded, weights, False)[1]
        return arrays, self._call_metrics(replies, (), None)[1]

    def _call_checked(
        self, aggregation: Aggregation, decoded: DecodedAggregate, weights: NDArray, check_deltas: bool
    ) -> StrategyOutput:
        def call(models: Sequence[Model], monitor: ReadMonitor | None) -> StrategyOutput:
            if not decoded.counters:
                return aggregation(models, monitor)
            # Views of bytes, so that the replies share one serialization of each tensor.
            distinct = {id(model): model for model in models}.items()
            views = {key: {n: parse_array(serialize_array(t)) for n, t in model.items()} for key, model in distinct}
            return aggregation(
                [views[id(m)] | counters for m, counters in zip(models, decoded.counters, strict=True)], monitor
            )

        def run_delta_trial(model: Model) -> Model:
            assert snapshot
            leaves = run_trial(call, snapshot, [model] * len(weights))
            return {name: leaves[f"arrays.{name}"] for name in model if f"arrays.{name}" in leaves}

        if self.settings.check_linearity:
            snapshot = self.linearity_check.take_snapshot()
            arrays, metrics = self.linearity_check.aggregate(call, snapshot, decoded, weights)
        else:
            snapshot, (arrays, metrics) = None, call([decoded.mean] * len(weights), None)
        if check_deltas:
            self._delta_check.check_aggregation(
                decoded, parse_model(arrays or {}), run_delta_trial if snapshot else None
            )
        return arrays, metrics

    def _build_next_model(
        self, arrays: SerializedModel | None, decoded: DecodedAggregate, exempt: Sequence[str]
    ) -> Model:
        if arrays is None:
            return parse_model(self._model)
        model = decoded.restore_dtypes(parse_model(arrays))
        for name in model.keys() & exempt:
            if model[name].shape != (exact := decoded.exact[name]).shape or not is_close(model[name], exact):
                model[name] = exact
        if not all(np.isfinite(model[name]).all() for name in decoded.updates if name in model):
            log(WARNING, "This round would make the model overflow, so the model is left unchanged")
            return parse_model(self._model)
        if any((model[name] < 0).any() for name in self.server.roles.variances if name in model):
            self.server.log_once(
                WARNING,
                f"{type(self.strategy).__name__} has made a variance negative, as it does with no radio. "
                "Remove optimize_bypassing=True to keep statistics out of the server's optimizer",
            )
        return model

    def _get_sort_key(self, node: Hashable) -> int:
        """Order replies by device id, so that sums of metrics do not depend on the order of arrival."""
        return self.registry.device_ids.get(node, -1)

    def _get_setting(self, name: str, default: Any) -> Any:
        """Return an attribute of the wrapped strategy, or of a strategy inside it."""
        return next(
            (getattr(member, name) for member in iter_strategies(self.strategy) if hasattr(member, name)), default
        )


@contextmanager
def patch_attributes(owner: object, attributes: Mapping[str, Any]) -> Iterator[None]:
    """Set instance attributes until the block ends. None deletes one, which exposes that of the class."""

    def assign(values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            vars(owner).pop(name, None)
            vars(owner).update({} if value is None else {name: value})

    previous = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    assign(attributes)
    try:
        yield
    finally:
        assign(dict.fromkeys(attributes))
        vars(owner).update(previous)
