"""The adapter for strategies of the Message API."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from logging import WARNING
from typing import Any, ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

from floa_flower.flower.adapters.base import StrategyAdapter
from floa_flower.flower.adapters.linearity_check import StrategyOutput
from floa_flower.flower.adapters.read_monitor import ReadMonitor
from floa_flower.flower.patches import copy_message, send_and_receive
from floa_flower.flower.protocol import wire
from floa_flower.flower.protocol.instruction import ID_KEY
from floa_flower.flower.protocol.records import build_record, filter_records, find_value, get_bytes
from floa_flower.flower.server.replies import Reply
from floa_flower.identity.references import get_package
from floa_flower.parameters import Model


class MessageAdapter(StrategyAdapter):
    """Has the methods of a Message API strategy."""

    method_name = "aggregate_train"
    no_metrics: ClassVar = {"train_metrics_aggr_fn": lambda *_: MetricRecord()}
    _failures: Sequence[Message] = ()
    _weight_key = ""

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Return the strategy's messages, with the instruction added to their config."""
        # FedAvg sizes its sample before it waits, which would make round 1 depend on timing.
        while len(list(grid.get_node_ids())) < self._get_setting("min_available_nodes", 0):
            time.sleep(0.2)
        self._weight_key = self._get_setting("weighted_by_key", "num-examples")

        def send_query(query: dict[str, Any], nodes: Sequence[int]) -> list[Reply]:
            values = {
                **config,
                "server-round": server_round,
                "proximal-mu": self._get_setting("proximal_mu", 0.0),
                **query,
            }
            keys = self._get_setting("arrayrecord_key", "arrays"), self._get_setting("configrecord_key", "config")
            content = RecordDict(dict(zip(keys, (arrays, ConfigRecord(values)), strict=True)))
            queries = [Message(content, node, MessageType.TRAIN, group_id=str(server_round)) for node in nodes]
            answers = send_and_receive(grid, queries, self.query_timeout_s)
            return [self._convert_reply(answer) for answer in answers if answer.has_content()]

        with self._prepare_training(server_round, grid.get_node_ids, send_query):
            messages = list(self.strategy.configure_train(server_round, arrays, config, grid))
        contents = {id(message.content): message.content for message in messages}
        records = {key: self._find_model_record(content, arrays) for key, content in contents.items()}
        if streams := build_record(self.streams):
            records = {key: (name, ArrayRecord({**record, **streams})) for key, (name, record) in records.items()}
            contents = {key: RecordDict({**contents[key], name: record}) for key, (name, record) in records.items()}
        models = {key: get_bytes(record) for key, (_, record) in records.items()}
        sent = {message.metadata.dst_node_id: models[id(message.content)] for message in messages}
        instruction = self._begin_round(server_round, get_bytes(arrays), sent)
        build_config = cache(lambda name: replace(instruction, record_name=name).to_config())
        build_content = cache(
            lambda key, **entries: _extend_config(contents[key], build_config(records[key][0]) | entries)
        )
        copies = self.server.draw_noisy_copies()
        for message in messages:
            key, node = id(message.content), message.metadata.dst_node_id
            content = build_content(key, **self.server.label_configs.get(node, {}))
            message.content = (
                RecordDict({**content, records[key][0]: build_record(copies[node])}) if copies else content
            )
            message.metadata.group_id = str(server_round)  # Replies inherit it, which identifies a late one.
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message | Reply]
    ) -> tuple[ArrayRecord, MetricRecord]:
        """Return the next model and the metrics."""
        answers, failures, stale_replies = [], [], []
        for message in replies:
            if isinstance(message, Reply):
                answers.append(message)
            elif message.has_error():
                failures.append(message)
            elif (group := message.metadata.group_id) not in ("", str(server_round)):
                stale_replies.append(f"node {message.metadata.src_node_id}: its reply is late, from round {group}")
            else:
                answers.append(self._convert_reply(message))
        errors = {item.metadata.src_node_id: f"error {item.error.code}: {item.error.reason}" for item in failures}
        self._failures = failures
        model, metrics = self._finish_round(server_round, answers, errors, stale_replies)
        return build_record(model), MetricRecord(metrics)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Return the strategy's messages, to nodes that are sampled by the seed."""
        with self._seed_sampling(server_round):
            return list(self.strategy.configure_evaluate(server_round, arrays, config, grid))

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        """Return the strategy's result for the replies in order of device id."""
        ordered = sorted(replies, key=lambda reply: self._get_sort_key(reply.metadata.src_node_id))
        return self.strategy.aggregate_evaluate(server_round, ordered)

    def _find_model_record(self, content: RecordDict, arrays: ArrayRecord) -> tuple[str, ArrayRecord]:
        """Return the record that clients train. Under `ideal` any would do, since both ends subtract from the same."""
        default_key = self._get_setting("arrayrecord_key", "arrays")
        return max(
            filter_records(content, ArrayRecord).items(),
            key=lambda item: (item[1].keys() == arrays.keys(), item[0] == default_key, item[1] is arrays),
            default=("", ArrayRecord()),
        )

    def _convert_reply(self, message: Message) -> Reply:
        arrays = list(filter_records(message.content, ArrayRecord).values())
        records = filter_records(message.content, MetricRecord).values()
        metrics: Mapping[str, Any] = next((record for record in records if self._weight_key in record), {})
        error = "" if len(arrays) == 1 else f"it has {len(arrays)} ArrayRecords, and the radio carries one"
        if not metrics and self.settings.weighting == "examples":
            error = f'it has no metric {self._weight_key}; add it, or pass weighting="equal" to OverTheAir'
        return Reply(
            node=message.metadata.src_node_id,
            tensors=get_bytes(arrays[0]) if arrays else {},
            has_wire_type=any(array.stype == wire.STYPE for record in arrays[:1] for array in record.values()),
            weight=metrics.get(self._weight_key),
            metrics=metrics,
            reported_id=find_value(message.content, ID_KEY),
            get_original=lambda: message,
            format_error=error,
        )

    def _call_aggregate(
        self, replies: Sequence[Reply], models: Sequence[Model], monitor: ReadMonitor | None, is_mean: bool = False
    ) -> StrategyOutput:
        contents = _build_contents(replies, models, monitor)
        if is_mean:
            contents = [
                RecordDict({**filter_records(contents[0], ArrayRecord), "": MetricRecord({self._weight_key: 1})})
            ]
        messages = [copy_message(reply.original, content) for reply, content in zip(replies, contents, strict=True)]
        arrays, metrics = self.strategy.aggregate_train(self.server.round_number, [*messages, *self._failures])
        return None if arrays is None else get_bytes(arrays), dict(metrics or {})

    def _can_metrics_read_arrays(self) -> bool:
        function = self._get_setting("train_metrics_aggr_fn", None)
        return function is not None and get_package(getattr(function, "__module__", "")) not in ("flwr", "floa_flower")

    def _call_metrics(
        self, replies: Sequence[Reply], models: Sequence[Model], monitor: ReadMonitor | None
    ) -> StrategyOutput:
        function = self._get_setting("train_metrics_aggr_fn", None)
        if function is None or not replies[(indexes := _select_majority_metrics(replies))[0]].metrics:
            return None, {}
        if self._can_metrics_read_arrays():
            contents = _build_contents(replies, models, monitor)
        else:
            contents = [reply.original.content for reply in replies]
        return None, dict(function([contents[index] for index in indexes], self._weight_key) or {})


def _build_contents(replies: Sequence[Reply], models: Sequence[Model], monitor: ReadMonitor | None) -> list[RecordDict]:
    """Replace each reply's arrays. Every record is a copy, since strategies modify them."""
    records = {key: build_record(model) for key, model in {id(model): model for model in models}.items()}
    contents = []
    for index, (reply, model) in enumerate(zip(replies, models, strict=True)):
        arrays = monitor.build_record(index, records[id(model)]) if monitor else records[id(model)]
        items = reply.original.content.items()
        contents.append(RecordDict({key: (arrays if isinstance(r, ArrayRecord) else r).copy() for key, r in items}))
    return contents


def _extend_config(content: RecordDict, entries: Mapping[str, Any]) -> RecordDict:
    """Return a copy with `entries` in its ConfigRecord. Some of Flower's mods refuse a second such record."""
    unused_key = "config" if "config" not in content else "radio config"
    key, config = next(iter(filter_records(content, ConfigRecord).items()), (unused_key, ConfigRecord()))
    return RecordDict({**content, key: ConfigRecord({**config, **entries})})


def _select_majority_metrics(replies: Sequence[Reply]) -> list[int]:
    """Return the indexes of the replies with the most common metric keys, since Flower raises on mixed ones."""
    signatures = [
        frozenset((key, len(value) if isinstance(value, list) else None) for key, value in reply.metrics.items())
        for reply in replies
    ]
    (majority, _), *others = Counter(signatures).most_common()
    if others:
        log(WARNING, "Some replies have other metrics than the rest; their updates are used, but not their metrics")
    return [index for index, signature in enumerate(signatures) if signature == majority]
