"""Model updates that are computed from a run's checkpoint, as input for error curves."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from floa_flower.experiment.errors import wrap_errors
from floa_flower.experiment.runtime.backends.cohort_task import get_training_set, train_updates
from floa_flower.experiment.runtime.federation import open_federation
from floa_flower.experiment.storage.checkpoint import Checkpoint
from floa_flower.experiment.training.loop import Cohort
from floa_flower.flower.protocol.records import serialize_array
from floa_flower.parameters.classification import classify_tensors
from floa_flower.parameters.layout import Layout
from floa_flower.radio import Memory


def compute_next_updates(path: Path) -> tuple[NDArray, NDArray]:
    """Return the (devices, entries) updates of the round after the run's last, and the (devices,) sample counts."""
    state = Checkpoint.load(path)
    with open_federation(state.config) as federation:
        federation.require_training_set()
        job, model = federation.job, federation.prepare(state).model | federation.streams
        layout = Layout(model, classify_tensors([model], frozen=federation.trainer.unsent_names))
        arrays = {name: serialize_array(array) for name, array in model.items()}
        states, partition = Memory.from_flat(state.algorithm).devices, get_training_set(job)[1]
        # After the last round of a schedule, the learning rate may be 0.
        round = min(len(state.rows) + 1, state.config["schedule"].get("rounds", math.inf))
        cohorts = (
            Cohort(round, arrays, {"server-round": round}, [k], [states.get(k, {})]) for k in range(len(partition))
        )
        with wrap_errors("training"):
            updates = [train_updates(job, cohort, layout)[1].cpu().numpy() for cohort in cohorts]
    return np.concatenate(updates), np.array(list(map(len, partition)))
