"""Counts the floating-point operations of a device's round."""

from collections import Counter

import torch
from torch.utils.flop_counter import FlopCounterMode

from floa_flower.experiment.data.samples import Samples
from floa_flower.experiment.hardware import seed_everything
from floa_flower.experiment.training.batches import list_batch_sizes
from floa_flower.experiment.training.trainer import LocalTrainer
from floa_flower.rounds.computing import OPERATIONS_KEY


def describe_work(trainer: LocalTrainer, samples: Samples, sample_count: int) -> dict[str, float]:
    """Return the metric for a device with `sample_count` samples like `samples`, if the run counts computing."""
    if (counts := trainer.operation_counts) is None:
        return {}
    sizes = Counter(list_batch_sizes(sample_count, trainer.settings))
    counts.update({size: _count_step_operations(trainer, samples, size) for size in sizes.keys() - counts.keys()})
    return {OPERATIONS_KEY: float(sum(step_count * counts[size] for size, step_count in sizes.items()))}


def _count_step_operations(trainer: LocalTrainer, samples: Samples, batch_size: int) -> int:
    trainer.load_state(trainer.parse_arrays(trainer.initial_arrays)[0], training=True)
    seed_everything(trainer.seed, trainer.device)
    rows = torch.arange(batch_size, device=samples.inputs.device) % len(samples)
    inputs, labels = trainer.load_batch(samples, rows[None])
    # The counter has no formula for oneDNN's recurrent kernel.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), FlopCounterMode(display=False) as counter:
        trainer.compute_loss(trainer.model, inputs[0], labels[0]).backward()
    return counter.get_total_flops()
