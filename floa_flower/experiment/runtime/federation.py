"""The server side of an experiment: rounds of a strategy over the air, on either backend."""

import json
import logging
import math
import operator
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import FedAvg

from floa_flower.experiment import hardware
from floa_flower.experiment.config.scheme import get_scheme
from floa_flower.experiment.config.values import NETWORK_GROUPS, Config, bind_target, build_target
from floa_flower.experiment.data import datasets, partitions
from floa_flower.experiment.data.samples import Data
from floa_flower.experiment.errors import RunError, wrap_errors
from floa_flower.experiment.runtime import server_strategy
from floa_flower.experiment.runtime.backends.base import Backend
from floa_flower.experiment.runtime.backends.client_app import get_partition_cache
from floa_flower.experiment.runtime.backends.cohort_task import get_training_set
from floa_flower.experiment.runtime.evaluation import Evaluator, get_test_set
from floa_flower.experiment.runtime.fingerprints import RESUME_REMEDY, compute_fingerprints, require_unchanged
from floa_flower.experiment.runtime.train_metrics import build_metric_columns, compute_train_loss
from floa_flower.experiment.runtime.training_job import describe_job
from floa_flower.experiment.storage import format2
from floa_flower.experiment.storage.checkpoint import Checkpoint
from floa_flower.experiment.training import schedules, scores
from floa_flower.experiment.training.algorithms import STREAM_PREFIX, ServerRound
from floa_flower.experiment.training.trainer import get_trainer
from floa_flower.flower.adapters.compatibility import validate_strategy
from floa_flower.flower.adapters.message import MessageAdapter
from floa_flower.flower.protocol import records
from floa_flower.flower.server.rejections import NoUsableReplyError, RejectedClientError
from floa_flower.flower.server.report import Report
from floa_flower.flower.server.server import Settings
from floa_flower.parameters import Model
from floa_flower.radio import Memory, Round
from floa_flower.radio.memory import flatten_memory
from floa_flower.results.files import RUNNING
from floa_flower.rounds.attackers import find_attackers
from floa_flower.rounds.costs import RoundCost
from floa_flower.rounds.network import Network
from floa_flower.rounds.privacy import plan_rounds

type _RoundOutcome = tuple[ArrayRecord, float, dict[str, Any]]  # The model, training loss and strategy's metrics.
_PROCESS_CACHES = (get_scheme, get_trainer, get_partition_cache, get_training_set, get_test_set)
_RESERVED_COLUMNS = ("round", "train_loss", "seconds", "config", "scheme", "seed", "status", "folder", *scores.NAMES)
_DIVERGENCE_LOSS = 1e9
_logger = logging.getLogger("floa_flower")


@contextmanager
def open_federation(config: Config) -> Iterator[Federation]:
    """Build a federation. Restore the log level, thread counts, global generators and user's model afterwards."""
    device, logger = hardware.choose_device(config["device"]), logging.getLogger("flwr")
    with hardware.use_single_thread(), hardware.restore_generators(device), torch.enable_grad(), ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        for function in _PROCESS_CACHES:
            stack.callback(function.cache_clear)
        logger.setLevel(max(logger.level, logging.WARNING))  # FedAvg logs several lines per round.
        get_scheme(config_json := json.dumps(config))  # An invalid scheme fails before the data is loaded.
        strategy, data = server_strategy.build_strategy(config), datasets.load_dataset(config)
        stack.enter_context(hardware.limit_training_threads())  # Only now, since a data set may import another BLAS.
        federation = Federation(config, config_json, strategy, data)
        stack.callback(federation.trainer.reset)
        yield federation


class Federation:
    """The server of one run. Its constructor validates all that can be validated before training.

    Attributes:
        job: What a device needs to train, in JSON.
        entry_count: The number of values in the model and the streams, apart from those that are frozen.
    """

    def __init__(self, config: Config, config_json: str, strategy: FedAvg, data: Data) -> None:
        self._config, self.config_json, self.scheme, self.data = config, config_json, get_scheme(config_json), data
        self._partitions = [] if data.train is None else partitions.partition_samples(config, data.train)
        self.job = describe_job(config, data, self._partitions)
        self.trainer = trainer = get_trainer(self.job)
        self.evaluator = Evaluator(config, self.job, data, self._partitions)
        self._initial_model = model = records.parse_model(trainer.initial_arrays)
        self._fingerprint_inputs = config, data, trainer, self.scheme, strategy
        # The mean of a counter need not be an integer, so it could not be recognized as a counter after a resume.
        counters = [name for name, tensor in model.items() if tensor.dtype.kind != "f"]
        with wrap_errors("config"):
            roles = {group: config[group] and build_target(group, config[group]) for group in NETWORK_GROUPS}
            network = Network(**roles, deadline_s=config["deadline_s"], statistics=config["statistics"])
            network.require_fit(self.scheme)
            sampled_count = config["devices_per_round"] or config["devices"]
            if network.defense and network.defense.groups > sampled_count:
                raise ValueError(
                    f"defense.groups={network.defense.groups} must be at most the {sampled_count} devices of a round"
                )
        with wrap_errors("strategy"):
            validate_strategy(strategy)
            settings = Settings(self.scheme, config["seed"], counters, config["optimize_bypassing"], differences=False)
            structure: dict[str, Any] = {"frozen": trainer.unsent_names, "ties": trainer.ties}
            settings = replace(settings, step_schedule=self._build_step_schedule(), network=network, **structure)
            self._adapter = MessageAdapter(strategy, settings, config["round_timeout_s"])
        self._adapter.round_count = config["rounds"]
        zeros = np.zeros(trainer.trainable_count, np.float32)
        self._adapter.streams = {STREAM_PREFIX + name: zeros for name in trainer.algorithm.stream_names}
        self.entry_count = sum(t.size for name, t in (model | self.streams).items() if name not in trainer.unsent_names)
        self._initial_attributes = dict(vars(strategy))

    @property
    def streams(self) -> Model:
        """The server's vectors for the client algorithm, under their names in a message."""
        return self._adapter.streams

    def require_training_set(self) -> None:
        """Raise RunError if only the nodes of a deployment have training data."""
        if self.data.train is None:
            raise RunError("dataset: it has no training set, which only the nodes of a deployment can supply")

    def _build_step_schedule(self) -> Callable[[int], float] | None:
        """Return the schedule for the step of a majority vote, which discards the magnitude of the updates."""
        schedule = bind_target("schedule", self._config["schedule"])
        scales_vote = self.scheme.uplink.needs_signs and self._config["schedule_scales_vote"]
        if not scales_vote or schedule.func is schedules.constant:
            return None
        self.scheme.scale_vote_step(1)  # It raises if the vote has no step.
        return lambda round: schedule(round) or 1  # At a factor of 0, every update is zero.

    def require_unchanged(self, fingerprints: Mapping[str, Any]) -> None:
        """Raise RunError if the data or the user's code does not match the stored `fingerprints`."""
        require_unchanged(fingerprints, *self._fingerprint_inputs)

    def prepare(self, state: Checkpoint) -> Checkpoint:
        """Initialize a new run, or restore `state`. Raise RunError if the run cannot continue as it started."""
        fingerprints = compute_fingerprints(*self._fingerprint_inputs)
        if not state.rows:
            self._require_trainable_batches()
            return replace(state, model=self._initial_model, fingerprints=fingerprints)
        if state.stranded and state.status == RUNNING:
            raise RunError(
                f"cannot resume: the algorithm's state or the encoder's memory was on the nodes of "
                f"device_ids={state.stranded[:10]}, so the checkpoint does not contain it. Start a new run; runs "
                "started with `floa` checkpoint it"
            )
        self.require_unchanged(state.fingerprints)
        shapes = [{name: array.shape for name, array in model.items()} for model in (state.model, self._initial_model)]
        if shapes[0] != shapes[1]:
            raise RunError(f"cannot resume: the model has changed its tensor names or shapes. {RESUME_REMEDY}")
        if not state.diverged and (expected := state.rows[-1].get("loss")) is not None:
            loss = self.evaluator.compute_scores(records.get_bytes(records.build_record(state.model)), map)["loss"]
            if not math.isclose(loss, expected, rel_tol=1e-2, abs_tol=1e-6):
                change = f"the test loss was {expected:.4g}, and is {loss:.4g}"
                raise RunError(f"cannot resume: the model or the data has changed: {change}. {RESUME_REMEDY}")
        self._adapter.server.memory = memory = Memory.from_flat(state.memory)
        if (privacy := self._adapter.settings.network.privacy) and state.status == RUNNING:
            with wrap_errors("cannot resume"):
                plan_rounds(privacy, self._config["rounds"], 1, memory)
        self._adapter.streams = {STREAM_PREFIX + n: v for n, v in Memory.from_flat(state.algorithm).server.items()}
        if state.status == RUNNING:
            server_strategy.restore_optimizer(self._adapter.strategy, state.optimizer)
        rows = state.rows
        if format2.CHECKSUMS in state.fingerprints:
            conditions = self.scheme.conditions()
            rows = [row | {"symbols": format2.migrate_symbols(row, conditions)} for row in rows]
            rows = [row | RoundCost().to_row(row["airtime_s"], row["energy_j"]) for row in rows]  # All else was free.
        return replace(state, rows=rows, fingerprints=fingerprints)

    def train(self, state: Checkpoint, backend: Backend) -> Iterator[Checkpoint]:
        """Run the remaining rounds, and yield a Checkpoint after each."""
        config, server, arrays = self._config, self._adapter.server, records.build_record(state.model)
        self._adapter.registry.register_nodes(backend.node_device_ids)
        backend.restore_states(Memory.from_flat(state.algorithm).devices if state.status == RUNNING else {})
        while state.status == RUNNING:
            started, round = time.perf_counter(), len(state.rows) + 1
            arrays, train_loss, metrics = self._run_round(round, arrays, backend)
            report = server.report
            diverged = (report.any_not_finite and not report.device_ids) or train_loss > _DIVERGENCE_LOSS
            should_evaluate = round % config["evaluate_every"] == 0 or round == config["rounds"] or diverged
            row = self._build_row(records.get_bytes(arrays) if should_evaluate else None, train_loss, metrics, backend)
            devices = backend.collect_states(server)
            streams = {name.removeprefix(STREAM_PREFIX): vector for name, vector in self.streams.items()}
            for note in (notes := [note for note in backend.notes if note not in state.notes]):
                _logger.info("%s", note)
            state = replace(
                state,
                rows=[*state.rows, row | {"seconds": time.perf_counter() - started}],
                device_totals=_accumulate_totals(state.device_totals, report),
                diverged=diverged or not row.get("loss", 0) < _DIVERGENCE_LOSS,
                was_silenced=state.was_silenced or bool(report.radio and report.radio.is_silenced),
                model=records.parse_model(arrays),
                memory=flatten_memory(Memory(server.memory.server, server.memory.devices | devices.encoder)),
                stranded=devices.stranded,
                optimizer=server_strategy.get_optimizer_state(self._adapter.strategy, self._initial_attributes),
                algorithm=flatten_memory(Memory(streams, devices.algorithm)),
                notes=state.notes + notes,
            )
            yield state
        if not state.device_totals and not state.diverged:
            raise RunError(f"no device could train; {server.report.faults[0]}")

    def describe_devices(self, arrays: records.SerializedModel, map_function: Callable) -> dict[str, list[float]]:
        """Return the columns of devices.csv that do not come from the rounds. `arrays` is the final model."""
        channel, device_count = self.scheme.link.channel, self._config["devices"]
        round = Round(self._config["seed"], 1, np.arange(device_count))
        placement: Any = channel.path_loss or channel.fading  # An urban fading model has its own path loss.
        with np.errstate(divide="ignore"):
            columns: dict[str, Any] = {
                "sample_count": np.array(list(map(len, self._partitions)), int),
                "distance_m": placement.draw_distances(round) if hasattr(placement, "draw_distances") else np.zeros(0),
                "mean_gain_db": 10 * np.log10(channel.mean_gains(round)),
                "accuracy": self.evaluator.compute_device_accuracies(arrays, map_function),
            }
        network, memory, device_ids = self._adapter.settings.network, self._adapter.server.memory, range(device_count)
        columns["attacker"] = network.attack and find_attackers(device_ids, memory).astype(int)
        columns["epsilon"] = network.privacy and network.privacy.compute_epsilons(memory, device_ids)
        return {name: values.tolist() for name, values in columns.items() if values is not None}

    def _require_trainable_batches(self) -> None:
        for device_id, indices in enumerate(self._partitions):
            if self.data.train and self.trainer.has_single_sample_batch(len(indices)):
                self.trainer.require_trainable_batches(self.data.train[indices], device_id)
                return  # One trial decides for all devices.

    def _run_round(self, round: int, arrays: ArrayRecord, backend: Backend) -> _RoundOutcome:
        adapter = self._adapter
        with wrap_errors(f"round {round}"):
            messages = adapter.configure_train(round, arrays, ConfigRecord({"job": self.job}), backend.grid)
            replies, losses = backend.train(messages, adapter.server)
            try:
                arrays, metrics = adapter.aggregate_train(round, replies)
            except (NoUsableReplyError, RejectedClientError) as error:
                if not adapter.server.report.any_not_finite:
                    raise
                return arrays, math.inf if isinstance(error, RejectedClientError) else math.nan, {}
            except Exception as error:
                if not hardware.is_out_of_memory(error):
                    raise
                remedy = "Free memory and resume, or start a run with a lower devices_per_round"
                raise ValueError(f"there is not enough memory for {len(replies)} payloads. {remedy}") from None
        report = adapter.server.report
        if self.streams and report.radio and report.radio.active.any():
            self._update_streams(round, report)
        train_loss, excluded = compute_train_loss(losses, report.device_ids), set(report.to_metrics())
        if server_strategy.has_default_metrics_function(adapter.strategy) and metrics.get("train-loss") == train_loss:
            excluded.add("train-loss")  # It would duplicate the column train_loss.
        return arrays, train_loss, {name: value for name, value in metrics.items() if name not in excluded}

    def _update_streams(self, round: int, report: Report) -> None:
        assert report.radio
        counts = np.array(list(map(len, self._partitions)) or [1] * self._config["devices"])
        received_ids = np.array(report.device_ids)[~report.radio.blocked]
        fraction = float(counts[received_ids[received_ids < len(counts)]].sum() / counts.sum())
        trainer, streams = self.trainer, {}
        server_round = ServerRound(trainer.get_learning_rate(round), trainer.mean_step_count, fraction)
        for name, vector in self.streams.items():
            mean, read_only = self._adapter.stream_updates.get(name, np.zeros_like(vector)), vector.view()
            read_only.flags.writeable = False
            with wrap_errors("algorithm"):
                result = trainer.algorithm.update_stream(
                    name.removeprefix(STREAM_PREFIX), read_only, mean, server_round
                )
                streams[name] = np.array(result, np.float32).reshape(vector.shape)
        self._adapter.streams = streams

    def _build_row(
        self, arrays: records.SerializedModel | None, train_loss: float, metrics: Mapping[str, Any], backend: Backend
    ) -> dict[str, float]:
        """Return the last round's row. It has scores only if `arrays` is given."""
        server = self._adapter.server
        row = {
            "round": server.round_number,
            **(self.evaluator.compute_scores(arrays, backend.map_function) if arrays else {}),
        }
        row["train_loss"] = train_loss
        for name, value in server.report.to_row().items():
            row[f"radio_{name}" if name in (*scores.NAMES, "round", "train_loss", "seconds") else name] = value
        row |= build_metric_columns(metrics, row)
        for name, value in self.evaluator.compute_user_metrics(arrays).items() if arrays else ():
            if name in row or name in _RESERVED_COLUMNS:
                raise RunError(f"metrics: {name} is the name of a built-in column; choose another")
            row[name] = value
        return row


def _accumulate_totals(totals: dict[str, list[float]], report: Report) -> dict[str, list[float]]:
    totals = dict(totals)
    if radio := report.radio:
        columns = radio.active.tolist(), radio.device_energy_j.tolist(), radio.device_power_mw.tolist()
        for device, is_active, energy_j, power_mw in zip(report.device_ids, *columns, strict=True):
            previous = totals.get(str(device), (0, 0, 0.0, 0.0, 0))
            totals[str(device)] = list(map(operator.add, previous, (1, is_active, energy_j, power_mw, 1), strict=True))
    return totals
