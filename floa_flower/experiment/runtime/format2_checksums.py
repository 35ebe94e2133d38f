"""The checksums of format 2, computed as that release did, to verify its checkpoints and searches.

The keys and the hashed strings are stored data, and must not change.
"""

import ast
import inspect
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from textwrap import dedent
from typing import Any
from zlib import crc32

from torch import nn

from floa_flower.experiment.config.values import Config
from floa_flower.experiment.data.samples import Data
from floa_flower.experiment.storage.format2 import SCHEME, compute_scheme_checksum
from floa_flower.experiment.training.trainer import LocalTrainer
from floa_flower.radio import Replay, Scheme
from floa_flower.radio.memory import iter_custom_components

_LIBRARIES = ("torch", "flwr", "floa_flower", "abc", "builtins", "typing", "functools", "dataclasses")
# Torch's layers gain attributes from release to release, which must not stop a resume. Only these are hashed.
_LAYER_SETTINGS = (
    *("p", "dropout", "momentum", "eps", "negative_slope", "alpha", "beta", "approximate", "min_val", "max_val", "dim"),
    *("kernel_size", "stride", "padding", "padding_mode", "dilation", "groups"),
    *("num_groups", "num_heads", "output_size"),
)


def compute_checksums(config: Config, data: Data, trainer: LocalTrainer, scheme: Scheme, strategy: object) -> dict:
    """Return the CRC-32 checksums, keyed by the subject that an error message names."""
    model = trainer.model
    shapes = [(name, tuple(tensor.shape)) for name, tensor in model.state_dict().items()]
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    texts = {
        "the model": f"{list(map(_describe_layer, model.modules()))}{shapes}{frozen}{_format_code(model.modules())}",
        "the code of the scheme's parts": _format_code(iter_custom_components(scheme)),
        "the code of the strategy, loss or transform": _format_code([strategy, trainer.loss, trainer.transform]),
    }
    if not config["model"]["_target_"].startswith("floa_flower.experiment.training."):
        # To three digits, since processors round random numbers differently.
        sums = [f"{parameter.detach().abs().sum():.3g}" for parameter in model.parameters()]
        texts["the start of the model's weights"] = str(sums)
    checksums = {subject: crc32(re.sub(r" at 0x\w+", "", text).encode()) for subject, text in texts.items()}
    checksums[SCHEME] = compute_scheme_checksum(scheme)
    if isinstance(fading := scheme.link.channel.fading, Replay):
        checksums["the gain file"] = crc32(Path(fading.path).expanduser().read_bytes())
    return {"the data": data.checksum} | checksums


def _describe_layer(layer: nn.Module) -> tuple[str, dict[str, Any]]:
    names = _LAYER_SETTINGS if _is_library(type(layer)) else vars(layer).keys() - {"training"}
    return type(layer).__name__, _filter_constants({name: vars(layer).get(name) for name in sorted(names)})


def _format_code(objects: Iterable[object]) -> str:
    """Return the normalized source of the user's functions and methods, and the constants that they refer to."""
    objects = list(objects)
    functions: list[Any] = list(filter(inspect.isfunction, objects))
    for cls in {base for instance in objects for base in type(instance).__mro__ if not _is_library(base)}:
        functions += filter(inspect.isfunction, vars(cls).values())  # In a notebook only methods have source.
    texts = set()
    for function in functions:
        with suppress(OSError, TypeError, ValueError, SyntaxError):
            if not _is_library(function) and function.__name__ not in ("__repr__", "__annotate__"):
                variables = inspect.getclosurevars(function)
                texts.add(f"{_filter_constants({**variables.globals, **variables.nonlocals})}{function.__defaults__}")
                texts.add(ast.unparse(ast.parse(dedent(inspect.getsource(function)))))
    return "".join(sorted(texts))


def _filter_constants(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in sorted(values.items()) if isinstance(value, int | float | str | tuple)}


def _is_library(code: Any) -> bool:
    return (code.__module__ or "").partition(".")[0].removesuffix("vision") in _LIBRARIES
