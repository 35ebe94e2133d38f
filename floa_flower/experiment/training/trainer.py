"""The user's module, loss, optimizer and algorithm in one process, checked against the data."""

import json
import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from floa_flower.experiment.config.values import bind_target, build_target, get_parameters
from floa_flower.experiment.data.samples import Samples
from floa_flower.experiment.errors import RunError, wrap_errors
from floa_flower.experiment.hardware import choose_device, disable_malloc_trimming, seed_everything, use_exact_cudnn
from floa_flower.experiment.training.algorithms import STREAM_PREFIX, ClientAlgorithm
from floa_flower.experiment.training.batches import list_batch_sizes
from floa_flower.experiment.training.channels_last import ChannelsLast, supports_channels_last
from floa_flower.experiment.training.inputs import iter_conversions
from floa_flower.experiment.training.label_attack import LabelAttack
from floa_flower.experiment.training.losses import LossBuffers, build_loss
from floa_flower.experiment.training.models import has_channels_last
from floa_flower.experiment.training.optimizers import StepFunction, select_step_function
from floa_flower.flower.protocol import records
from floa_flower.flower.protocol.records import SerializedModel
from floa_flower.validation import require_instance

type Forward = Callable[[Tensor], Tensor]
type Tensors = dict[str, Tensor]


class LocalTrainer:
    """What training and evaluation need. Use it under `limit_training_threads`, so that results are reproducible.

    Args:
        job: The config keys that devices need, and the shape, dtype and classes of the data.

    Attributes:
        settings: The config's `training`.
        trainable_names: The parameters that require a gradient, each under its first name.
        frozen_names: All names of the other parameters.
        unsent_names: Those of them that stay off the air.
        operation_counts: The operations of a step by batch size, as far as they are known. None if computing is free.
        label_attack: The run's attack, if it changes labels.
        ties: For each further name of a parameter or buffer, its first name.
        attribute_names: The names of all parameters and buffers, with each module under its first name only.
    """

    def __init__(self, job: Mapping[str, Any]) -> None:
        self.seed, self.settings, self.mean_step_count = job["seed"], job["training"], job["mean_step_count"]
        self.device, self.classify = choose_device(job["device"]), bool(job["classes"])
        self.operation_counts: dict[int, int] | None = {} if job["counts_operations"] else None
        self.uses_bfloat16 = job["precision"] == "bfloat16"
        disable_malloc_trimming()
        data_properties = {"input_shape": job["input_shape"], "classes": job["outputs"], "outputs": job["outputs"]}
        self.loss, self.algorithm = build_loss(job["loss"]), build_target("algorithm", job["algorithm"])
        with wrap_errors("config"):
            require_instance("algorithm", self.algorithm, ClientAlgorithm)
        self.has_attack, self.label_attack = bool(job["attack"]), LabelAttack.from_job(job)
        self._schedule = bind_target("schedule", job["schedule"])
        self._optimizer = bind_target("optimizer", job["optimizer"])
        self.transform = job["transform"] and _build_for_data("transform", job["transform"], data_properties)
        self.convert_inputs: Callable[[Tensor], Tensor] = lambda inputs: inputs
        self._parsed: tuple[list[bytes], Tensors, Tensors] = [], {}, {}
        with wrap_errors("model"):
            seed_everything(self.seed, self.device)
            self.model = _build_for_data("model", job["model"], data_properties)
            if not isinstance(self.model, nn.Module):
                raise ValueError(f"{job['model']['_target_']} must return a torch.nn.Module, got {type(self.model)}")
            self._modes = [(layer, layer.training) for layer in self.model.modules()]
            self._original_device = next((parameter.device for parameter in self.model.parameters()), self.device)
            # The trial calls must not change the initial state. A lazy module has no weights before its first call.
            if any(map(nn.parameter.is_lazy, self.model.state_dict().values())):
                self._fit_to_data(job)
            self.model.train()  # An override may unfreeze parameters, or unmerge adapters.
            self._inspect_tensors(job["send_frozen"])
            self.loss_buffers = LossBuffers(self.loss, self.model)
            try:
                self._fit_to_data(job)
                self._probe_layout(job)
            finally:
                self.reset()
        accepted = get_parameters(self._optimizer.func).keys() - self._optimizer.keywords.keys()
        self._options = {key: self.settings[key] for key in ("momentum", "weight_decay") if key in accepted}
        with wrap_errors("optimizer"):
            optimizer = self.build_optimizer(self.model.parameters(), self.get_learning_rate(1))
        with wrap_errors("algorithm"):
            self.algorithm.require_optimizer(optimizer)
        self.model.to(self.device)

    def _inspect_tensors(self, sends_frozen: bool) -> None:
        model, state = self.model, self.model.state_dict()
        self.initial_arrays = {name: records.serialize_array(tensor.cpu().numpy()) for name, tensor in state.items()}
        buffers = dict(model.named_buffers(remove_duplicate=False))
        parameters = dict(model.named_parameters(remove_duplicate=False))
        self._transient_buffers = {
            name: buffer.detach().clone() for name, buffer in model.named_buffers() if name not in state
        }
        first_names: dict[Tensor, str] = {}
        aliases = {name: first_names.setdefault(tensor, name) for name, tensor in (parameters | buffers).items()}
        self.ties = {name: first for name, first in aliases.items() if name != first}
        prefixes = dict(model.named_modules())
        self.attribute_names = [name for name in aliases if name.rpartition(".")[0] in prefixes]
        self.frozen_names = {name for name, parameter in parameters.items() if not parameter.requires_grad}
        self.trainable_names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        self.unsent_names = [] if sends_frozen else [name for name in state if name in self.frozen_names]
        self.trainable_count = sum(parameters[name].numel() for name in self.trainable_names)

    def require_trainable_batches(self, samples: Samples, device_id: int) -> None:
        """Check that a device has no batch of one sample, or that the model can train on such a batch.

        Args:
            samples: the device's training samples.
            device_id: for the error message.

        Raises:
            RunError: if the loss can be computed for two samples, but not for the one sample of some batch.
        """
        if not self.has_single_sample_batch(len(samples)):
            return
        if (error := self._find_batch_error(samples, [0])) and not self._find_batch_error(
            samples, [0, len(samples) - 1]
        ):
            batch_size = self.settings["batch_size"] or "null"
            raise RunError(
                f"device {device_id} has {len(samples)} sample(s), so training.batch_size={batch_size} "
                f"gives a batch of 1 sample, on which the model cannot train ({error}). Choose a partition with at "
                "least 2 samples for each device (fewer devices, or partition.min_samples=2 with partition=dirichlet) "
                "and a training.batch_size of at least 3, or replace BatchNorm with GroupNorm"
            )

    def has_single_sample_batch(self, sample_count: int) -> bool:
        """Return True if a device with `sample_count` samples gets a batch of one sample."""
        return sample_count > 0 and 1 in list_batch_sizes(sample_count, self.settings)

    def reset(self) -> None:
        """Restore the module's initial state, device and modes, since it may be the user's object."""
        self.load_state(self.parse_arrays(self.initial_arrays)[0], training=True)
        self.model.zero_grad()
        self.model.to(self._original_device)
        self.loss_buffers.restore()
        for layer, mode in self._modes:
            layer.training = mode

    def parse_arrays(self, arrays: SerializedModel) -> tuple[Tensors, Tensors]:
        """Return the read-only state dict and streams on the device. The last result is cached, to save an upload."""
        data, cached = list(arrays.values()), self._parsed[0]
        if len(data) != len(cached) or not all(map(operator.is_, data, cached, strict=True)):
            # The arrays are read-only views of a message's bytes. from_dlpack accepts them; from_numpy would warn.
            state = {
                name: torch.from_dlpack(array).to(self.device) for name, array in records.parse_model(arrays).items()
            }
            names = [name for name in self.algorithm.stream_names if STREAM_PREFIX + name in state]
            self._parsed = data, state, {name: state.pop(STREAM_PREFIX + name) for name in names}
        return self._parsed[1:]

    def get_sent_tensors(self, arrays: SerializedModel) -> Tensors:
        """Return the result of `parse_arrays` under the names of `arrays`."""
        state, streams = self.parse_arrays(arrays)
        return state | {STREAM_PREFIX + name: vector for name, vector in streams.items()}

    def load_state(self, state: Mapping[str, Tensor], training: bool) -> None:
        """Load a state dict into the module, and set its mode."""
        if not self.model.training:
            self.model.train()  # An override may change the weights, as to unmerge adapters, so it precedes the load.
        self.model.load_state_dict(state)
        self.loss_buffers.reset(self.device)
        for name, start in self.get_transient_buffers().items():  # Otherwise one device's values would reach the next.
            owner, _, leaf = name.rpartition(".")
            setattr(self.model.get_submodule(owner), leaf, start)
        self.model.train(training)

    def get_transient_buffers(self) -> Tensors:
        """Return a copy of the initial value of each buffer that is not in the state dict."""
        return {name: start.to(self.device, copy=True) for name, start in self._transient_buffers.items()}

    def move_samples(self, samples: Samples) -> Samples:
        """Return `samples` on the training device, unless a transform needs them or they would take half its memory."""
        is_large = self.device.type == "cuda" and samples.inputs.nbytes > torch.cuda.mem_get_info(self.device)[0] / 2
        if self.transform or is_large:
            return samples
        return Samples(samples.inputs.to(self.device), samples.labels.to(self.device))

    def load_batch(self, samples: Samples, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the inputs and labels of (devices, batch) `rows`. They are copies, since a model may modify them."""
        flat_rows = rows.flatten()
        inputs, labels = self.convert_inputs(samples.inputs.index_select(0, flat_rows)), samples.labels[flat_rows]
        if self.transform:
            inputs = torch.stack([self.transform(sample) for sample in inputs])
        return inputs.to(self.device).unflatten(0, rows.shape), labels.to(self.device).unflatten(0, rows.shape)

    def compute_loss(self, forward: Forward, inputs: Tensor, labels: Tensor) -> Tensor:
        """Return the training loss of one device's batch."""
        with torch.autocast(self.device.type, torch.bfloat16) if self.uses_bfloat16 else nullcontext():
            return self.loss(forward(inputs), labels, self.classify)

    def get_learning_rate(self, round: int) -> float:
        """Return the learning rate in `round`."""
        with wrap_errors("schedule"):
            return self._optimizer.keywords.get("lr", self.settings["learning_rate"]) * self._schedule(round)

    def build_optimizer(self, parameters: Iterable[Tensor], learning_rate: float) -> torch.optim.Optimizer:
        """Return a new optimizer for `parameters`."""
        return self._optimizer(parameters, lr=learning_rate, **self._options)

    @cached_property
    def step_function(self) -> StepFunction:
        """The way to call the optimizer. It is lazy because a backward pass initializes CUDA, which prevents forks."""
        build_optimizer = partial(self.build_optimizer, learning_rate=self.get_learning_rate(1))
        return select_step_function(build_optimizer, self.model.parameters())

    def run_with_layout_fallback[Result](self, function: Callable[[Forward], Result]) -> Result:
        """Call `function` channels-last if possible. It must load and seed the model, so that a retry is identical."""
        if self.device.type == "cuda":
            with use_exact_cudnn():
                return function(self.model)
        if self._takes_channels_last:
            # A failure is not cached, or results would depend on which process trains which device.
            with suppress(Exception):  # An error that the layout did not cause is raised again below.
                return function(partial(ChannelsLast().run_forward, self.model))
        return function(self.model)

    def _find_batch_error(self, samples: Samples, rows: list[int]) -> str | None:
        """Return why the initial model has no finite training loss on these `rows`, or None if it has one."""
        self.load_state(self.parse_arrays(self.initial_arrays)[0], training=True)
        seed_everything(self.seed, self.device)
        try:
            inputs, labels = self.load_batch(samples, torch.tensor([rows]))
            loss = self.compute_loss(self.model, inputs[0], labels[0])
        except Exception as error:
            return f"{type(error).__name__}: {error}".splitlines()[0]
        finally:
            self.reset()
            self.model.to(self.device)
        return None if loss.isfinite().all() else "the loss is not finite"

    def _fit_to_data(self, job: Mapping[str, Any]) -> None:
        """Check the model on two inputs. Select the first conversion of the inputs that it accepts."""
        shape, output_count = tuple(job["input_shape"]), job["outputs"]
        example = torch.zeros(2, *shape, dtype=getattr(torch, job["input_dtype"]), device=self.device)
        hint = " (height, width, channels), but torch expects the channels first" if has_channels_last(shape) else ""
        self.model.to(self.device).eval()
        with torch.no_grad(), wrap_errors(f"model: it cannot take inputs of shape {shape}{hint}"):
            for conversion in iter_conversions(example.dtype, job["uint8_inputs"]):
                try:
                    outputs, self.convert_inputs = self.model(conversion(example.clone())), conversion
                    break
                except RuntimeError as error:
                    last_error = error
            else:
                raise last_error
        if not isinstance(outputs, Tensor):
            raise ValueError(f"forward() must return one tensor, got {type(outputs).__name__}")
        label_shape = tuple(job["label_shape"])
        if self.classify and (outputs.shape[:-1] != (2, *label_shape) or outputs.shape[-1] < output_count):
            unit = f"token, in the shape {(*label_shape, output_count)}" if label_shape else "sample"
            raise ValueError(
                f"expected {output_count} class scores per {unit}, got shape {tuple(outputs.shape[1:])}. "
                "If the labels are not class indices, set task=regression and a loss for it"
            )
        if not self.classify and outputs.numel() != 2 * output_count:
            raise ValueError(
                f"expected {output_count} outputs per sample, as in a label, got {tuple(outputs.shape[1:])}"
            )
        self.output_count = outputs[0].numel()
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise ValueError("no parameter has requires_grad=True")

    def _probe_layout(self, job: Mapping[str, Any]) -> None:
        example, dtype = torch.randn(8, *job["input_shape"], device=self.device), getattr(torch, job["input_dtype"])
        example = example if dtype.is_floating_point else (example > 0).to(dtype)  # Valid as pixels and as tokens.
        self._takes_channels_last = example.is_cpu and supports_channels_last(self.model, self.convert_inputs(example))


@lru_cache(maxsize=1)
def get_trainer(job: str) -> LocalTrainer:
    """Return the process's trainer for a `job` in JSON. The server and its in-process clients share it."""
    return LocalTrainer(json.loads(job))


def _build_for_data(subject: str, config: Mapping[str, Any], data_properties: Mapping[str, Any]) -> Any:
    """Call a target with those `data_properties` that it has parameters for."""
    factory = bind_target(subject, config)
    with wrap_errors(subject):
        requested = get_parameters(factory).keys() - config.keys()
        return factory(**{name: value for name, value in data_properties.items() if name in requested})
