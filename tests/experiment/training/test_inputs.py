import numpy as np
import pytest
from torch import nn

from floa_flower.experiment import RunError, run

VALUES, LABELS = np.random.default_rng(0).random((80, 6)), np.arange(80) % 3


def compute_loss(inputs, *overrides, **objects):
    pair = inputs, LABELS
    settings = ("scheme=ideal", "devices=2", "rounds=1", "workers=1", "training.learning_rate=0.001")
    return run(*settings, *overrides, dataset=(pair, pair), **objects)["loss"][0]


@pytest.mark.parametrize(
    ("maximum", "setting", "are_pixels"),
    [(1, "null", False), (128, "null", True), (16, "pixels", True), (16, "numbers", False), (255, "numbers", False)],
)
def test_uint8_inputs_equal_their_conversion_to_floats(maximum, setting, are_pixels):
    inputs = np.round(VALUES / VALUES.max() * maximum).astype(np.uint8)
    floats = (inputs.astype(np.float32) / 255 - 0.5) / 0.25 if are_pixels else inputs.astype(np.float32)
    assert compute_loss(inputs, f"uint8_inputs={setting}") == pytest.approx(compute_loss(floats), rel=1e-6)


@pytest.mark.parametrize("maximum", [2, 127])
def test_ambiguous_uint8_inputs_are_refused_unless_the_model_takes_them(maximum):
    class Converting(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs.float())

    inputs = np.round(VALUES / VALUES.max() * maximum).astype(np.uint8)
    with pytest.raises(RunError, match="uint8_inputs=pixels"):
        compute_loss(inputs)
    model = Converting(6, 3)
    assert compute_loss(inputs, model=model) == compute_loss(inputs.astype(np.float32), model=model)


def test_uint8_numbers_can_be_token_indices():
    tokens, model = (VALUES * 20).astype(np.uint8), nn.EmbeddingBag(20, 3)
    assert compute_loss(tokens, "uint8_inputs=numbers", model=model) == compute_loss(tokens.astype(int), model=model)
