"""Applies an attack on labels to a batch of an attacker."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from floa_flower.experiment.config.values import build_target
from floa_flower.experiment.data.samples import IGNORED_LABEL
from floa_flower.experiment.errors import RunError, wrap_errors
from floa_flower.rounds import Attack
from floa_flower.rounds.attackers import LABELS_CONFIG_KEY, LABELS_METRIC_KEY
from floa_flower.validation import require_instance


@dataclass(frozen=True)
class LabelAttack:
    """An attack that overrides `change_labels`, with the data's number of classes."""

    attack: Attack
    class_count: int

    @classmethod
    def from_job(cls, job: Mapping[str, Any]) -> LabelAttack | None:
        """Return the job's attack if it changes labels. Raise RunError if they are not classes."""
        if not job["attack"]:
            return None
        with wrap_errors("config"):
            require_instance("attack", attack := build_target("attack", job["attack"]), Attack)
        if attack.changes_labels and not job["classes"]:
            raise RunError(f"attack={type(attack).__name__} changes class labels, and a regression has none")
        return cls(attack, job["outputs"]) if attack.changes_labels else None

    def change_labels(self, labels: Tensor) -> Tensor:
        """Return the attacker's version of (devices, batch, ...) `labels`. Ignored tokens stay ignored."""
        result = labels.cpu().numpy().astype(np.int64)
        for row in result:
            is_labelled = row != IGNORED_LABEL
            changed = np.asarray(self.attack.change_labels(row[is_labelled], self.class_count))
            if changed.shape != (is_labelled.sum(),) or not np.isin(changed, np.arange(self.class_count)).all():
                raise ValueError(
                    f"{type(self.attack).__name__}.change_labels must return {is_labelled.sum()} class indices below "
                    f"{self.class_count}, got {changed!r:.80}"
                )
            row[is_labelled] = changed
        return torch.from_numpy(result).to(labels)


def confirm_labels(config: Mapping[str, Any]) -> dict[str, int]:
    """Return the metric that confirms the `config` of a device under an attack on labels."""
    return {LABELS_METRIC_KEY: int(config[LABELS_CONFIG_KEY])} if LABELS_CONFIG_KEY in config else {}
