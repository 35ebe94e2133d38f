"""The options of the radio's Hydra groups, derived from signatures so that each default is written once."""

from collections.abc import Callable
from functools import cache
from operator import attrgetter
from types import NoneType
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from floa_flower import channels, radio, rounds, schemes
from floa_flower.experiment.config.values import LABEL_KEY, get_parameters

LINK_KEYS = tuple(key for key in radio.LinkSettings.__annotations__ if key != "channel")
COMPONENT_GROUPS = ("channel", "power_rule", "encoder")  # Recipe parameters that have their own groups.
FREE_GROUPS = ("computing", "downlink")  # Their option for None is `free`.
# Parameters of schemes and encoders that default to a top-level key, which an experiment can set.
INHERITED = {"zeros": "${zeros}", "keep_limit": "${conventions.keep_limit}"}
_RADIO_OPTIONS = {
    "fading": {"rayleigh": "Rayleigh", "rician": "Rician", "none": "NoFading", "replay": "Replay"},
    "path_loss": {"ring": "PathLoss", "urban": "PathLoss.urban", "carrier": "PathLoss.carrier"},
    "power_rule": {"threshold": "ThresholdRule", "peak": "PeakInversion"},
    "encoder": {
        "analog": "Analog",
        "interleaved": "Interleaved",
        "mo": "MagnitudeScaledSigns",
        "rotated": "RotatedSigns",
        "sketch": "Sketch",
        "sparse": "SparseProjection",
        "levels": "Levels",
        "low_rank": "LowRank",
    },
}
_ROUND_OPTIONS: dict[str, dict[str, Any]] = {
    "selection": {
        "random": rounds.RandomSelection,
        "round_robin": rounds.RoundRobin,
        "best_channel": rounds.BestChannel,
        "proportional_fair": rounds.ProportionalFair,
        "importance": rounds.ImportanceSampling,
        "energy_budget": rounds.EnergyBudget,
    },
    "computing": {"phone": rounds.Phone},
    "downlink": {"digital": rounds.DigitalDownlink, "analog": rounds.AnalogDownlink},
    "attack": {
        "sign_flip": rounds.SignFlip,
        "label_flip": rounds.LabelFlip,
        "noise": rounds.GaussianNoise,
        "alie": rounds.Alie,
    },
    "defense": {"group_median": rounds.GroupMedian},
    "interference": {"jammer": rounds.Jammer},
    "privacy": {"channel_noise": rounds.ChannelNoise},
}
_STANDARD_FADING_OPTIONS = {"tdl": "Tdl", "cdl": "Cdl", "uma": "UrbanMacro", "umi": "UrbanMicro"}


@cache
def register_options() -> None:
    """Register the built-in schemes and radio components with Hydra."""
    store = ConfigStore.instance()
    for name in schemes.__all__:
        register_option("scheme", name, f"floa_flower.schemes.{name}", getattr(schemes, name))
    for group, options in _RADIO_OPTIONS.items():
        for name, path in options.items():
            register_option(group, name, f"floa_flower.radio.{path}", attrgetter(path)(radio))
    for group, kinds in _ROUND_OPTIONS.items():
        for name, kind in kinds.items():
            register_option(group, name, f"floa_flower.rounds.{kind.__name__}", kind, **{LABEL_KEY: name})
    for group in ("path_loss", "attack", "defense", "interference", "privacy", *FREE_GROUPS):
        store.store("free" if group in FREE_GROUPS else "none", {group: None}, group, package="_global_")
    for name, class_name in _STANDARD_FADING_OPTIONS.items():
        register_option("fading", name, f"floa_flower.channels.{class_name}", getattr(channels, class_name))
    channel = {"_target_": "floa_flower.radio.Channel", **_get_defaults(radio.Channel)}
    channel |= {"fading": "${fading}", "path_loss": "${path_loss}"}
    link = {"name": None, **dict.fromkeys(LINK_KEYS)}
    store.store("radio", {"link": link, "channel": channel}, package="_global_")


def register_option(group: str, name: str, target: str, function: Callable | None, **extra_keys: Any) -> None:
    """Make `group=name` select `target`. The defaults of `function` become keys that a user can set."""
    node = {"_target_": target, **(_get_defaults(function) if function else {}), **extra_keys}
    if target == "floa_flower.schemes.ris":
        node["carrier_hz"] = (
            f"${{oc.select:path_loss.carrier_hz,${{oc.select:fading.carrier_hz,{node['carrier_hz']}}}}}"
        )
    if group == "scheme":
        node = {key: value for key, value in node.items() if key not in COMPONENT_GROUPS}
        node |= {key: None for key in LINK_KEYS if key not in node}  # None inherits the link's.
    # Hydra has one store for the process and no API to remove an option, so options stay. They contain no objects.
    store = ConfigStore.instance()
    store.store(name, node, group, replace=True)
    store.repo[group] = _SharedDict(store.repo[group])


class _SharedDict(dict):
    """A dict that `deepcopy` does not copy. Hydra copies its whole store on each lookup, which would take seconds."""

    def __deepcopy__(self, _: dict) -> _SharedDict:
        return self


def _get_defaults(function: Callable) -> dict[str, Any]:
    defaults = {}
    for name, parameter in get_parameters(function).items():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if parameter.default is parameter.empty and not is_variadic:
            defaults[name] = MISSING
        elif type(parameter.default) in (bool, int, float, str, NoneType):
            is_builtin = function.__module__.startswith("floa_flower.")
            defaults[name] = INHERITED.get(name, parameter.default) if is_builtin else parameter.default
            if is_builtin and name == "divide_by":  # The key exists only if an experiment sets it.
                defaults[name] = f"${{oc.select:conventions.divide_by,{parameter.default}}}"
    return defaults
