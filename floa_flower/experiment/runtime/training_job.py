"""The job: all that a device needs to know in order to train, as the server sends it."""

import json
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from floa_flower.experiment.config.values import Config
from floa_flower.experiment.data.samples import Data
from floa_flower.experiment.errors import RunError, wrap_errors
from floa_flower.experiment.training.batches import list_batch_sizes
from floa_flower.experiment.training.inputs import infer_uint8_inputs
from floa_flower.experiment.training.losses import CrossEntropy, build_loss

_JOB_KEYS = (
    *("seed", "devices", "dataset", "validation", "partition", "model", "training", "optimizer", "schedule", "loss"),
    *("transform", "device", "precision", "algorithm", "send_frozen", "attack"),
)


def describe_job(config: Config, data: Data, partition: Sequence[NDArray]) -> str:
    """Return the config keys that devices need, and the properties of the data, in JSON."""
    classes, training = _list_classes(config, data), config["training"]
    if config["stop_at_accuracy"] and not classes:
        raise RunError("stop_at_accuracy has no effect: a regression has no accuracy; remove it")
    step_counts = [len(list_batch_sizes(len(indices), training)) for indices in partition]
    has_tokens = bool(classes) and data.test.labels.ndim > 1
    properties = {
        "input_shape": data.test.inputs.shape[1:],
        "input_dtype": str(data.test.inputs.dtype).removeprefix("torch."),
        "uint8_inputs": config["uint8_inputs"] or infer_uint8_inputs(data),
        "classes": classes[:1] if has_tokens else classes,  # A vocabulary is large, and only images need the names.
        "outputs": len(classes) or data.test.labels[0].numel(),
        "counts_operations": config["computing"] is not None,
        "label_shape": data.test.labels.shape[1:],
        "mean_step_count": float(np.mean(step_counts or [training["steps"] or training["epochs"]])),
    }
    return json.dumps({key: config[key] for key in _JOB_KEYS} | properties)


def _list_classes(config: Config, data: Data) -> list[str]:
    """Return the class names, or an empty list for a regression."""
    with wrap_errors("loss"):
        loss, task = build_loss(config["loss"]), config["task"]
        if task == "regression":
            if isinstance(loss, CrossEntropy):
                raise ValueError("cross_entropy cannot combine with task=regression; set loss=mse or your own")
            return []
        classes = loss.classes(data) or (data.classes if task else [])
    if task and not classes:
        raise RunError("task=classification requires labels that are class indices from 0")
    return classes
