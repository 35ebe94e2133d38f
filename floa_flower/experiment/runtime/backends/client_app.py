"""The ClientApp of the `flower` backend. It receives its job from the server, and reads its data on its node."""

import json
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from floa_flower.experiment.data import datasets, partitions
from floa_flower.experiment.data.samples import Samples
from floa_flower.experiment.errors import RunError, format_user_frames, wrap_errors
from floa_flower.experiment.hardware import limit_training_threads
from floa_flower.experiment.training.label_attack import confirm_labels
from floa_flower.experiment.training.loop import Cohort, train_cohort
from floa_flower.experiment.training.operations import describe_work
from floa_flower.experiment.training.trainer import get_trainer
from floa_flower.flower.client.mod import over_the_air_mod
from floa_flower.flower.protocol.instruction import ID_KEY, parse_device_id
from floa_flower.flower.protocol.records import build_record, get_bytes, parse_model
from floa_flower.radio.arrays import to_numpy

ALGORITHM_KEY = "algorithm"  # The client algorithm's record in a node's state.


def _run_client_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Run the client on one thread. Add the user's frames to an exception's text, which is all the server gets."""
    try:
        with limit_training_threads():
            return call_next(message, context)
    except Exception as error:
        if isinstance(error, RunError) or not (frames := format_user_frames(error)):
            raise
        raise RunError(f"{error}{frames}") from error


client_app = ClientApp(mods=[_run_client_mod, over_the_air_mod])


@client_app.train()
def train(message: Message, context: Context) -> Message:
    """Train the received model on this device's samples, and reply with the result."""
    content: Any = message.content
    config, arrays = content["config"], content["arrays"]
    job, device_id = str(config["job"]), parse_device_id(context.node_config.get(ID_KEY))
    if device_id is None:
        raise RunError(f"this node requires a {ID_KEY} in its --node-config")
    samples = get_partition_cache(job).load(device_id, context.node_config.get("data"))
    trainer, state = get_trainer(job), parse_model(context.state.get(ALGORITHM_KEY) or {})  # type: ignore[arg-type]
    cohort = Cohort(config["server-round"], get_bytes(arrays), dict(config), [device_id], [state])
    result = train_cohort(trainer, cohort, trainer.move_samples(samples), [np.arange(len(samples))])
    if next_state := result.states[0]:
        context.state[ALGORITHM_KEY] = build_record({name: to_numpy(vector) for name, vector in next_state.items()})
    trained = build_record({name: to_numpy(tensor[0]) for name, tensor in result.tensors.items()})
    metrics = MetricRecord({"num-examples": len(samples), "train-loss": float(result.losses[0])})
    metrics.update(describe_work(trainer, samples, len(samples)) | confirm_labels(config))
    device = ConfigRecord({ID_KEY: device_id})  # Not a metric, which the strategy would average.
    return Message(RecordDict({"arrays": trained, "metrics": metrics, "device": device}), reply_to=message)


class _PartitionCache:
    """Each device's samples, which are loaded once per process."""

    def __init__(self, job: str) -> None:
        self._job, self._job_json = json.loads(job), job
        self._samples: dict[int, Samples] = {}
        self._indices: list = []

    def load(self, device_id: int, path: object = None) -> Samples:
        """Return the samples in the node's `path`, or else the device's partition of the job's data set."""
        if device_id not in self._samples:
            self._samples[device_id] = self._select(device_id) if path is None else self._read(device_id, str(path))
        return self._samples[device_id]

    def _read(self, device_id: int, path: str) -> Samples:
        job = self._job
        with wrap_errors(f"data={path}"):
            samples = datasets.read_node_data(path, job["dataset"], job["classes"])
            if (shape := list(samples.inputs.shape[1:])) != job["input_shape"]:
                raise ValueError(f"expected inputs of the server's shape {job['input_shape']}, got {shape}")
            dtype = str(samples.inputs.dtype).removeprefix("torch.")
            if (dtype == "uint8") != (job["input_dtype"] == "uint8"):  # They would be scaled differently.
                raise ValueError(f"expected inputs of the server's dtype {job['input_dtype']}, got {dtype}")
        get_trainer(self._job_json).require_trainable_batches(samples, device_id)  # The server cannot check this data.
        return samples

    def _select(self, device_id: int) -> Samples:
        if (train := datasets.load_dataset(self._job).train) is None:
            raise RunError("the data set has no training set, so this node requires data=PATH in its --node-config")
        if device_id >= self._job["devices"]:
            raise RunError(f"{ID_KEY} must be less than devices={self._job['devices']}, got {device_id}")
        self._indices = self._indices or partitions.partition_samples(self._job, train)
        return train[self._indices[device_id]]


get_partition_cache = lru_cache(maxsize=1)(_PartitionCache)
