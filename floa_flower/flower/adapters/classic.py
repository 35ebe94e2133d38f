"""The adapter for strategies of the classic API."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from logging import WARNING
from typing import Any, ClassVar

from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar, log
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvgM

from floa_flower.flower.adapters.base import StrategyAdapter
from floa_flower.flower.adapters.linearity_check import StrategyOutput
from floa_flower.flower.adapters.read_monitor import ReadMonitor
from floa_flower.flower.protocol import wire
from floa_flower.flower.protocol.instruction import ID_KEY
from floa_flower.flower.protocol.records import STYPE, build_parameters, get_bytes
from floa_flower.flower.server.replies import Reply
from floa_flower.parameters import Model

type FitResults = list[tuple[ClientProxy, FitRes]]
type FitFailures = list[tuple[ClientProxy, FitRes] | BaseException]
type EvaluateResults = list[tuple[ClientProxy, EvaluateRes]]
type EvaluateFailures = list[tuple[ClientProxy, EvaluateRes] | BaseException]


class ClassicAdapter(StrategyAdapter):
    """Has the methods of a classic strategy."""

    method_name = "aggregate_fit"
    no_metrics: ClassVar = {"fit_metrics_aggregation_fn": lambda _: {}}
    _result_count = 0
    _failures: Sequence[Any] = ()

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Return the strategy's instructions, with ours added to their config."""
        # FedAvg sizes its sample before it waits, which would make round 1 depend on timing.
        if client_manager.num_available() < (min_count := self._get_setting("min_available_clients", 0)):
            client_manager.wait_for(min_count, 86400)

        def send_query(query: dict[str, Any], nodes: Sequence[str]) -> list[Reply]:
            configure, proxies = self._get_setting("on_fit_config_fn", None), client_manager.all()
            config = {
                "proximal_mu": self._get_setting("proximal_mu", 0.0),
                **(configure(server_round) if configure else {}),
            }
            ins = FitIns(parameters, config | query)
            with ThreadPoolExecutor(len(nodes)) as pool:
                futures = {
                    node: pool.submit(proxies[node].fit, ins, self.query_timeout_s, server_round) for node in nodes
                }
            return [_convert_reply(proxies[node], f.result()) for node, f in futures.items() if not f.exception()]

        with self._prepare_training(server_round, client_manager.all, send_query):
            pairs = self.strategy.configure_fit(server_round, parameters, client_manager)
        sent = {proxy.cid: get_bytes(ins.parameters) for proxy, ins in pairs}
        config = self._begin_round(server_round, get_bytes(parameters), sent).to_config()
        copies = {node: build_parameters(model) for node, model in self.server.draw_noisy_copies().items()}
        configs = [{**ins.config, **config, **self.server.label_configs.get(proxy.cid, {})} for proxy, ins in pairs]
        return [
            (proxy, FitIns(copies.get(proxy.cid, ins.parameters), node_config))
            for (proxy, ins), node_config in zip(pairs, configs, strict=True)
        ]

    def aggregate_fit(
        self, server_round: int, results: FitResults, failures: FitFailures
    ) -> tuple[Parameters, dict[str, Scalar]]:
        """Return the next model and the metrics."""
        errors: dict[Any, str] = {}
        for failure in failures:
            if isinstance(failure, BaseException):  # It names no client.
                log(WARNING, "Round %d: a client failed: %s", server_round, failure)
                errors[None] = str(failure)
            else:
                errors[failure[0].cid] = f"{failure[1].status.code.name}: {failure[1].status.message}"
        self._result_count, self._failures = len(results), failures
        model, metrics = self._finish_round(server_round, [_convert_reply(*result) for result in results], errors)
        return build_parameters(model), metrics

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Return the strategy's instructions, to clients that are sampled by the seed."""
        with self._seed_sampling(server_round):
            return self.strategy.configure_evaluate(server_round, parameters, client_manager)

    def aggregate_evaluate(
        self, server_round: int, results: EvaluateResults, failures: EvaluateFailures
    ) -> tuple[float | None, dict[str, Scalar]]:
        """Return the strategy's result for the results in order of device id."""
        ordered = sorted(results, key=lambda result: self._get_sort_key(result[0].cid))
        return self.strategy.aggregate_evaluate(server_round, ordered, failures)

    def _call_aggregate(
        self, replies: Sequence[Reply], models: Sequence[Model], monitor: ReadMonitor | None, is_mean: bool = False
    ) -> StrategyOutput:
        serialized = {key: build_parameters(model) for key, model in {id(model): model for model in models}.items()}
        results = []
        for index, (reply, model) in enumerate(zip(replies, models, strict=True)):
            (proxy, result), tensors = reply.original, list(serialized[id(model)].tensors)
            parameters = monitor.build_parameters(index, tensors) if monitor else Parameters(tensors, STYPE)
            weight = 1 if is_mean else reply.weight
            results.append(
                (proxy, replace(result, parameters=parameters, num_examples=weight, metrics={**result.metrics}))
            )
        rejected_count = self._result_count - len(self.server.report.device_ids)
        failures = [*self._failures, *(ValueError("OverTheAir rejected a reply") for _ in range(rejected_count))]
        strategy = self.strategy
        # FedAvgM initializes its momentum only in a round numbered 1, in which no device may have transmitted.
        is_uninitialized = isinstance(strategy, FedAvgM) and strategy.server_momentum and not strategy.momentum_vector
        aggregated, metrics = strategy.aggregate_fit(
            1 if is_uninitialized else self.server.round_number, results, failures
        )
        return None if aggregated is None else get_bytes(aggregated), dict(metrics)

    def _call_metrics(
        self, replies: Sequence[Reply], models: Sequence[Model], monitor: ReadMonitor | None
    ) -> StrategyOutput:
        function = self._get_setting("fit_metrics_aggregation_fn", None)
        return None, dict(function([(reply.weight, reply.metrics) for reply in replies])) if function else {}


def _convert_reply(proxy: ClientProxy, result: FitRes) -> Reply:
    return Reply(
        node=proxy.cid,
        tensors=get_bytes(result.parameters),
        has_wire_type=result.parameters.tensor_type == wire.STYPE,
        weight=result.num_examples,
        metrics=result.metrics,
        reported_id=result.metrics.get(ID_KEY),
        get_original=lambda: (proxy, result),
    )
