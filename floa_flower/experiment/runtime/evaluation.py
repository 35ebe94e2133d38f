"""The scores of the global model on the test set, overall and by device."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from floa_flower.experiment.config.values import Config, resolve_callable
from floa_flower.experiment.data import datasets, partitions
from floa_flower.experiment.data.samples import IGNORED_LABEL, Data, Samples
from floa_flower.experiment.errors import RunError, wrap_errors
from floa_flower.experiment.hardware import seed_everything
from floa_flower.experiment.training import scores
from floa_flower.experiment.training.losses import CustomLoss
from floa_flower.experiment.training.trainer import Forward, get_trainer
from floa_flower.flower.protocol.records import SerializedModel
from floa_flower.results.files import expand_metrics

_MAX_BATCH_SIZE, _MAX_BATCH_OUTPUTS = 625, 2**24


class Evaluator:
    """Scores the models of one run. A method's `map_function` distributes the batches over processes."""

    def __init__(self, config: Config, job: str, data: Data, partition: Sequence[NDArray]) -> None:
        self._job, self._data, self._partition, self._trainer = job, data, partition, get_trainer(job)
        self._labels = data.test.labels.numpy()
        self._has_tokens = self._trainer.classify and self._labels.ndim > 1
        self.has_roc_curve = self._trainer.classify and not self._has_tokens
        self._metrics = config["metrics"] and resolve_callable("metrics", config["metrics"])
        self._is_natural = (
            getattr(resolve_callable("partition", config["partition"]), "func", None) is partitions.natural
        )
        self._by_device = config["evaluate_devices"]
        if self._by_device and not (self._trainer.classify and data.train):
            raise RunError("evaluate_devices=true requires a classification, and a training set on the server")

    def compute_scores(self, arrays: SerializedModel, map_function: Callable) -> dict[str, float]:
        """Return the built-in scores. The primary one comes first."""
        predictions, loss = self._predict(arrays, map_function)
        if self._has_tokens:
            is_labelled = self._labels != IGNORED_LABEL
            result = scores.score_predictions(predictions[is_labelled], self._labels[is_labelled], loss)
        elif self._trainer.classify:
            result = scores.score_classification(_compute_log_probabilities(predictions), self._labels)
        else:
            result = scores.score_regression(predictions, self._labels.reshape(len(predictions), -1))
        if self._by_device:
            result["worst_device_accuracy"] = float(np.fmin.reduce(self._score_devices(predictions)))
        return result | {"loss": loss}

    def compute_user_metrics(self, arrays: SerializedModel) -> dict[str, float]:
        """Return what the config's `metrics` function returns, by column name."""
        if not self._metrics:
            return {}
        trainer, test = self._trainer, self._data.test
        trainer.load_state(trainer.parse_arrays(arrays)[0], training=False)
        seed_everything(trainer.seed, trainer.device)
        inputs, labels = (tensor.to(trainer.device, copy=True) for tensor in (test.inputs, test.labels))
        with wrap_errors("metrics"), torch.no_grad():
            result = self._metrics(trainer.model, Samples(trainer.convert_inputs(inputs), labels, test.device_ids))
            if not isinstance(result, Mapping):
                raise ValueError(f"it must return a dict of numbers by name, got {result!r:.60}")
            values = {
                str(name): value.tolist() if hasattr(value, "tolist") else value for name, value in result.items()
            }
            for name, value in values.items():
                if not all(isinstance(number, Real) for number in (value if isinstance(value, list) else [value])):
                    raise ValueError(f"{name} must be a number or a list of numbers, got {value!r:.60}")
        return expand_metrics(values)

    def compute_device_accuracies(self, arrays: SerializedModel, map_function: Callable) -> NDArray | None:
        """Return the (devices,) accuracies, or None unless `evaluate_devices` is set."""
        return self._score_devices(self._predict(arrays, map_function)[0]) if self._by_device else None

    def compute_roc_curve(self, arrays: SerializedModel, map_function: Callable) -> NDArray:
        """Return the (points, 2) false and true positive rates."""
        log_probabilities = _compute_log_probabilities(self._predict(arrays, map_function)[0])
        return np.column_stack([scores.FALSE_POSITIVE_RATES, scores.compute_roc_curve(log_probabilities, self._labels)])

    def _predict(self, arrays: SerializedModel, map_function: Callable) -> tuple[NDArray, float]:
        """Return the (samples, outputs) outputs or the (samples, tokens) predicted classes, and the loss."""
        trainer = self._trainer
        size = min(_MAX_BATCH_SIZE, max(1, _MAX_BATCH_OUTPUTS // trainer.output_count))
        batches = [slice(start, start + size) for start in range(0, len(self._labels), size)]
        tasks = [[batch] for batch in batches] if trainer.device.type == "cpu" else [batches]
        with wrap_errors("model"):
            results = list(map_function(partial(_predict_batches, self._job, arrays, self._has_tokens), tasks))
        predictions = np.concatenate([predictions for predictions, _ in results])
        if self._has_tokens:
            return predictions, sum(loss_sum for _, loss_sum in results) / max((self._labels != IGNORED_LABEL).sum(), 1)
        if isinstance(trainer.loss, CustomLoss):  # It may read the model, which this process may not have evaluated.
            trainer.load_state(trainer.parse_arrays(arrays)[0], training=False)
        with wrap_errors("loss"), torch.no_grad():
            outputs, labels = torch.tensor(predictions, device=trainer.device), get_test_set(self._job).labels
            loss = float(trainer.loss(outputs, labels.to(trainer.device, copy=True), trainer.classify))
        return predictions.reshape(len(predictions), -1), loss

    def _score_devices(self, predictions: NDArray) -> NDArray:
        """Return the accuracy on each device's own test samples, or else on its distribution of classes."""
        labels, device_count = self._labels.reshape(len(predictions), -1), len(self._partition)
        is_correct = (predictions if self._has_tokens else predictions.argmax(axis=1)).reshape(labels.shape) == labels
        is_labelled = labels != IGNORED_LABEL
        with np.errstate(invalid="ignore"):  # The accuracy of a device with no test sample is NaN.
            if self._is_natural and (test_ids := self._data.test.device_ids) is not None:
                owners = partitions.list_owners(self._data.train)
                is_known = np.isin(test_ids, owners)
                if not is_known.any():
                    examples = f"{test_ids[:2].tolist()} against {owners[:2].tolist()}"
                    raise RunError(f"evaluate_devices: no test sample's device id is a training sample's: {examples}")
                devices = owners.searchsorted(test_ids[is_known])
                correct, total = (
                    np.bincount(devices, mask[is_known].sum(1), device_count) for mask in (is_correct, is_labelled)
                )
                return correct / total
            devices, classes = self._training_labels
            size = 1 + max(classes.max(), labels.max())
            by_class = np.bincount(labels[is_correct], minlength=size) / np.bincount(
                labels[is_labelled], minlength=size
            )
            is_tested = ~np.isnan(by_class[classes])
            devices, accuracies = devices[is_tested], by_class[classes[is_tested]]
            return np.bincount(devices, accuracies, device_count) / np.bincount(devices, minlength=device_count)

    @cached_property
    def _training_labels(self) -> tuple[NDArray, NDArray]:
        """The device and the class of each training label."""
        assert self._data.train
        labels = self._data.train.labels.numpy()[np.concatenate(self._partition)]
        devices = np.repeat(np.arange(len(self._partition)), [len(rows) * labels[0].size for rows in self._partition])
        is_labelled = labels.ravel() != IGNORED_LABEL
        return devices[is_labelled], labels.ravel()[is_labelled]


@lru_cache(maxsize=1)
def get_test_set(job: str) -> Samples:
    """Return the test set of a `job` in JSON, on the training device if it fits."""
    return get_trainer(job).move_samples(datasets.load_dataset(json.loads(job)).test)


def _predict_batches(
    job: str, arrays: SerializedModel, has_tokens: bool, batches: Sequence[slice]
) -> tuple[NDArray, float]:
    """Return the outputs in float32. For tokens, return their classes and the sum of their losses instead."""
    trainer, test = get_trainer(job), get_test_set(job)

    def predict(forward: Forward) -> tuple[NDArray, float]:
        trainer.load_state(trainer.parse_arrays(arrays)[0], training=False)
        seed_everything(trainer.seed, trainer.device)  # For a model that is random in evaluation too.
        predictions: list[Any] = []
        loss_sum = 0.0
        for batch in batches:
            inputs = test.inputs[batch].to(trainer.device, copy=True)  # The model may modify its inputs.
            outputs = forward(trainer.convert_inputs(inputs)).float()
            predictions.append(
                outputs.argmax(dim=-1) if has_tokens else outputs.reshape(len(inputs), *outputs.shape[1:])
            )
            labels = test.labels[batch]
            if has_tokens and (count := int((labels != IGNORED_LABEL).sum())):
                loss_sum += count * float(trainer.loss(outputs, labels.to(trainer.device, copy=True), True))
        return torch.cat(predictions).cpu().numpy(), loss_sum

    with wrap_errors("model"), torch.no_grad():  # In a worker process too.
        return trainer.run_with_layout_fallback(predict)


def _compute_log_probabilities(outputs: NDArray) -> NDArray:
    """Return the log-softmax of (samples, classes) scores, in column-major order for per-class access."""
    return torch.from_numpy(outputs).t().contiguous().log_softmax(dim=0).t().numpy()
