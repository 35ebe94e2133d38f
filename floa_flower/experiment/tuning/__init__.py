"""Hyperparameter search with Optuna, and the leaderboard of each scheme's best trial."""

from floa_flower.experiment.tuning.study import tune

__all__ = ["tune"]
