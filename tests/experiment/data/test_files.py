"""Data files in common formats load correctly, or raise an error that gives the cause."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from floa_flower.experiment.data import datasets

RAMP = np.linspace(0, 1, 16).reshape(4, 4)


def load_images(root):
    return datasets.image_folder(root, size=4, channels=1, mean=0, std=1)


def write_images(root, *directories, count=5):
    for directory in directories:
        (root / directory).mkdir(parents=True)
        for index in range(count):
            Image.new("L", (4, 4), 20 * len(directory)).save(root / directory / f"{index}.png")


def build_transparent_ramp(shade):
    return Image.fromarray(
        np.dstack([np.full((4, 4, 3), shade), 255 * (RAMP if shade else 1 - RAMP)]).round().astype(np.uint8)
    )


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("black on transparent.png", build_transparent_ramp(0)),
        ("white on transparent.png", build_transparent_ramp(255)),
        ("float.tiff", Image.fromarray(RAMP.astype(np.float32))),
        ("deep.pgm", Image.fromarray((65535 * RAMP).astype(np.uint16))),
        ("deep.png", Image.fromarray((65535 * RAMP).astype(np.uint16))),
        ("photo.JFIF", Image.fromarray((255 * RAMP).astype(np.uint8))),
    ],
)
def test_each_image_format_gives_the_same_pixels(tmp_path, name, image):
    write_images(tmp_path, "train/a")
    (tmp_path / "test/a").mkdir(parents=True)
    image.save(tmp_path / "test/a" / name, **{"quality": 100} if "JFIF" in name else {})
    np.testing.assert_allclose(load_images(tmp_path).test.inputs[0, 0], RAMP, atol=0.01)


@pytest.mark.parametrize(
    ("train", "test"), [("Train", "Test"), ("training", "testing"), ("train", "val"), ("seg_train", "seg_test")]
)
def test_the_splits_are_found_however_they_are_spelled(tmp_path, train, test):
    write_images(tmp_path, f"{train}/cat", f"{train}/dog")
    write_images(tmp_path, f"{test}/dog", count=2)
    data = load_images(tmp_path)
    assert (data.classes, len(data.train), data.test.labels.tolist()) == (["cat", "dog"], 10, [1, 1])


def test_a_val_directory_is_the_validation_set_and_a_class_may_be_named_train(tmp_path, capsys):
    write_images(tmp_path, "a/train/car", "a/test/car", "b/car", "b/train")
    write_images(tmp_path, "a/val/car", count=3)
    assert (
        len(load_images(tmp_path / "a").select_validation_set(0.2).test) == 3 and "floa-tune" in capsys.readouterr().err
    )
    assert load_images(tmp_path / "b").classes == ["car", "train"]


def test_a_symlinked_directory_is_read_and_the_validation_fraction_is_held_out(tmp_path):
    write_images(tmp_path, "data/train/a", "data/test/a")
    write_images(tmp_path, "elsewhere", count=15)
    (tmp_path / "data/train/a/more").symlink_to(tmp_path / "elsewhere")
    data = load_images(tmp_path / "data")
    assert len(data.train) == 20 and len(data.select_validation_set(0.4).test) == 8


def test_an_unreadable_file_or_unknown_directory_is_named(tmp_path):
    write_images(tmp_path, "a/train/x", "a/extra/x", "b/x", "c/x")
    Image.fromarray(300 * RAMP.astype(np.float32)).save(tmp_path / "b/x/counts.tif")
    (tmp_path / "c/x/phone.heic").write_text("no decoder")
    for directory, message in (("a", "extra"), ("b", r"counts\.tif.*to 300"), ("c", r"phone\.heic")):
        with pytest.raises(ValueError, match=message):
            load_images(tmp_path / directory)


def test_mixed_images_train_and_sidecar_files_are_ignored(floa, metrics, tmp_path):
    for name, level in (("dark", 30), ("light", 220)):
        (directory := tmp_path / "mes photos, été" / name).mkdir(parents=True)
        for sidecar in ("._0.png", "Thumbs.db", "notes.txt"):
            (directory / sidecar).write_text("not an image")
        for index in range(15):
            Image.new("L", (9 + index, 12), level + index).convert("RGBA" if index % 2 else "P").save(
                directory / f"{index}.PNG"
            )
    (directory.parent / ".ipynb_checkpoints").mkdir()
    photos = "dataset=image_folder 'dataset.root=mes photos, été'"
    assert floa(f"{photos} dataset.size=8 devices=3 rounds=9 output_dir=out") == 0
    assert metrics("out")[-1]["accuracy"] == 1
    (directory / "broken.jpg").write_text("not an image")
    assert "broken.jpg" in floa(photos)


def save_arrays(path, inputs, labels):
    np.savez(path, inputs=inputs, labels=labels, test_inputs=inputs, test_labels=labels)


def test_uint8_pixels_with_channels_last_equal_standardized_inputs(floa, metrics):
    pixels, labels = np.random.default_rng(0).integers(256, size=(20, 8, 8, 3), dtype=np.uint8), np.arange(20) % 2
    save_arrays("keras.npz", pixels, labels.astype(np.uint16)[:, None])
    save_arrays("clean.npz", (pixels.transpose(0, 3, 1, 2) / 255 - 0.5) / 0.25, labels)
    shared = "dataset=arrays model=cifar_cnn scheme=ideal devices=2 rounds=2"
    for name in ("keras", "clean"):
        assert floa(f"{shared} dataset.path={name}.npz output_dir={name}") == 0
    assert metrics("keras")[-1]["loss"] == pytest.approx(metrics("clean")[-1]["loss"], rel=1e-4)
    Path("own_cnn.py").write_text("from torch import nn\ndef make():\n    return nn.Conv2d(3, 2, 8)")
    assert "expects the channels first" in floa("dataset=arrays dataset.path=keras.npz model._target_=own_cnn.make")


@settings(max_examples=40)
@given(
    st.sampled_from(["<f2", ">f4", "<f8", "<i2", "<u4", "?"]),
    st.sampled_from(["u1", "<u2", ">i4", "<u8", "<f8", "?"]),
    st.booleans(),
)
def test_arrays_of_any_numeric_dtype_keep_their_values(tmp_path_factory, inputs_dtype, labels_dtype, is_fortran):
    path, inputs = (
        tmp_path_factory.mktemp("arrays") / "data.npz",
        np.eye(4, 3, dtype=inputs_dtype, order="CF"[is_fortran]),
    )
    save_arrays(path, inputs, np.array([0, 1, 1, 0], labels_dtype))
    data = datasets.arrays(path)
    assert data.train.inputs.tolist() == inputs.tolist() and data.train.labels.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["cat", "dog"], "labels must be real numbers"),
        ([0, 1, 1], "one label per input"),
        ([-1, 1], "class indices"),
        (np.eye(2), "class indices"),
    ],
)
def test_invalid_labels_are_refused(floa, labels, message):
    save_arrays("data.npz", np.eye(2), labels)
    assert message in floa("dataset=arrays dataset.path=data.npz devices=1")
