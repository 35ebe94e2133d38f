"""Test scores. F1 and ROC AUC are one-vs-rest macro averages."""

# sklearn.metrics gives the same values, which the tests check, but it is too slow to call in every round:
#
#                                  here      scikit-learn   one round
#   classification, 10,000 x 10    2.6 ms    23 ms          500 ms (MNIST, MLP)
#   classification, 360 x 10       0.24 ms   9.9 ms         30 ms (digits)
#   regression, 360 x 1            0.03 ms   0.85 ms
#
# The ROC curve is computed once, but importing sklearn.metrics would add 0.5 s to a run whose data does not need it.

import numpy as np
from numpy.typing import NDArray

NAMES = ("accuracy", "loss", "f1", "roc_auc", "r2", "rmse", "mae", "worst_device_accuracy")
FALSE_POSITIVE_RATES = np.linspace(0, 1, 201) ** 2  # Dense near zero, where good classifiers differ.


def score_regression(predicted: NDArray, targets: NDArray) -> dict[str, float]:
    """Return R^2, MSE, RMSE and MAE of (samples, outputs) predictions. R^2 weights each output by its variance."""
    errors, variance = predicted.astype(float) - targets, float(targets.var(axis=0, dtype=float).mean())
    loss, mae = float(np.mean(errors**2)), float(np.abs(errors).mean())
    return {"r2": 1 - loss / variance if variance else np.nan, "loss": loss, "rmse": loss**0.5, "mae": mae}


def score_predictions(predicted: NDArray, labels: NDArray, loss: float) -> dict[str, float]:
    """Return the accuracy, `loss` and F1 of (samples,) predicted classes."""
    classes = 1 + max(predicted.max(), labels.max())
    true_positives = np.bincount(labels[predicted == labels], minlength=classes)
    occurrences = np.bincount(labels, minlength=classes) + np.bincount(predicted, minlength=classes)
    f1 = float(np.mean(2 * true_positives[occurrences > 0] / occurrences[occurrences > 0]))
    return {"accuracy": float(true_positives.sum() / len(labels)), "loss": loss, "f1": f1}


def score_classification(log_probabilities: NDArray, labels: NDArray) -> dict[str, float]:
    """Return accuracy, cross-entropy, F1 and ROC AUC of (samples, classes) log-probabilities."""
    areas = [
        np.mean(negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right"))
        / (2 * len(negatives))
        for positives, negatives in _sort_scores_by_class(log_probabilities, labels)
    ]
    loss = -float(log_probabilities[np.arange(len(labels)), labels].mean(dtype=float))
    scores = score_predictions(log_probabilities.argmax(axis=1), labels, loss)
    return scores | {"roc_auc": float(np.mean(areas)) if areas else np.nan}


def compute_roc_curve(log_probabilities: NDArray, labels: NDArray) -> NDArray:
    """Return the true positive rate at each of FALSE_POSITIVE_RATES. Ties are interpolated linearly, as in the AUC."""
    curves = []
    for positives, negatives in _sort_scores_by_class(log_probabilities, labels):
        thresholds = np.unique(np.concatenate([positives, negatives]))[::-1]
        fpr, tpr = (np.append(0, 1 - group.searchsorted(thresholds) / len(group)) for group in (negatives, positives))
        curves.append(np.interp(FALSE_POSITIVE_RATES, fpr, tpr))
    return np.mean(curves, axis=0) if curves else np.full_like(FALSE_POSITIVE_RATES, np.nan)


def _sort_scores_by_class(log_probabilities: NDArray, labels: NDArray) -> list[tuple[NDArray, NDArray]]:
    """Return the sorted scores of the positive and of the negative samples, for each class that has both."""
    masks = ((scores, labels == label) for label, scores in enumerate(log_probabilities.T))
    return [(np.sort(scores[mask]), np.sort(scores[~mask])) for scores, mask in masks if mask.any() and not mask.all()]
