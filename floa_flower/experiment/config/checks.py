"""Validation of a composed config: each value is valid, and each override has an effect."""

from collections.abc import Collection

from hydra.utils import get_object

from floa_flower.experiment.config.options import LINK_KEYS
from floa_flower.experiment.config.values import NETWORK_GROUPS, Config, flatten, get_parameters, get_short_name
from floa_flower.radio import MagnitudeScaledSigns
from floa_flower.validation import format_suggestion, require_choice, require_count, require_flag, require_number

_GROUPS = (
    "scheme",
    "dataset",
    "partition",
    "model",
    "optimizer",
    "schedule",
    "loss",
    "strategy",
    "fading",
    "channel",
    "algorithm",
    "selection",
)
_OPTIONAL_GROUPS = (
    "path_loss",
    "power_rule",
    "encoder",
    "transform",
    "metrics",
    *(g for g in NETWORK_GROUPS if g not in _GROUPS),
)
_KNOWN_KEYS = {
    "": (
        *_GROUPS,
        *_OPTIONAL_GROUPS,
        *("seed", "rounds", "devices", "devices_per_round", "stop_at_accuracy", "hold", "evaluate_every", "validation"),
        *("training", "link", "conventions", "device", "precision", "workers", "round_timeout_s", "output_dir"),
        *("resume", "esn0_db", "zeros", "shards_per_device"),
        *("uint8_inputs", "optimize_bypassing", "schedule_scales_vote"),
        *("backend", "cohort_memory_mb", "send_frozen", "evaluate_devices", "task", "deadline_s", "statistics"),
    ),
    "training": ("learning_rate", "epochs", "steps", "batch_size", "momentum", "weight_decay"),
    "link": ("name", *LINK_KEYS),
    "conventions": ("keep_limit", "free_side_information", "block_symbols", "divide_by"),
}
_MAX_VALUES = {"rounds": 1_000_000, "training.epochs": 100_000, "training.steps": 1_000_000, "devices": 1_000_000}
OBJECT_REMEDY = "an object from Python keeps its settings; to sweep them, pass a dict of objects"
_COSINE_TARGET = "floa_flower.experiment.training.schedules.cosine"


def build_unknown_key_error(key: str, config: Config) -> ValueError:
    """Return the error for an unknown `key`, with the most similar key of `config` as a suggestion."""
    known, leaf = [name for name in flatten(config) if name != key], key.rsplit(".", 1)[-1]
    known.sort(key=lambda name: not name.startswith("link."))
    for name in known:
        words = get_short_name(name).split("_")
        if leaf in ("_".join(words), "".join(word[:1] for word in words)):
            return ValueError(f"there is no setting {key}; did you mean {name}?")
    return ValueError(f"there is no setting {key}{format_suggestion(key, known)}")


def require_known_keys(config: Config, unresolved: str) -> None:
    """Raise ValueError for an unknown key, unless an interpolation in the `unresolved` config refers to it."""
    for section, names in _KNOWN_KEYS.items():
        for name in (config[section] if section else config).keys() - set(names):
            if "${" + (key := f"{section}.{name}".lstrip(".")) not in unresolved:
                raise build_unknown_key_error(key, {k: v for k, v in config.items() if k != name})


def validate_values(config: Config) -> None:
    """Raise ValueError if a value of `config` has the wrong type or is out of range."""
    for group in (*_GROUPS, *(group for group in _OPTIONAL_GROUPS if config[group] is not None)):
        if not isinstance(config.get(group), dict) or "_target_" not in config[group]:
            raise ValueError(f"{group} must be a mapping with a _target_, got {config.get(group)!r}")
    require_count("seed", config["seed"], at_least=0)
    flat, training = flatten(config), config["training"]
    for key in ("rounds", "training.epochs", "evaluate_every", "hold", "shards_per_device"):
        require_count(key, flat[key])
    for key in ("devices", "devices_per_round", "workers", "training.batch_size", "training.steps"):
        if flat[key] is not None:
            require_count(key, flat[key])
    require_number("training.learning_rate", training["learning_rate"], above=0, at_most=1e30)
    require_number("training.momentum", training["momentum"], at_least=0, below=1)
    require_number("training.weight_decay", training["weight_decay"], at_least=0)
    require_number("validation", config["validation"], at_least=0, at_most=0.5)
    require_number("round_timeout_s", config["round_timeout_s"], above=0)
    require_choice("device", config["device"], ("auto", "cpu", "cuda"))
    require_choice("precision", config["precision"], ("float32", "bfloat16"))
    require_choice("uint8_inputs", config["uint8_inputs"], (None, "pixels", "numbers"))
    require_choice("optimize_bypassing", config["optimize_bypassing"], (None, True, False))
    require_choice("statistics", config["statistics"], ("exact", "analog"))
    require_choice("backend", config["backend"], ("batched", "flower"))
    require_choice("task", config["task"], (None, "classification", "regression"))
    if config["cohort_memory_mb"] is not None:
        require_number("cohort_memory_mb", config["cohort_memory_mb"], above=0)
    for key in ("schedule_scales_vote", "send_frozen", "evaluate_devices"):
        require_flag(key, config[key])
    require_flag("conventions.keep_limit", config["conventions"]["keep_limit"])
    MagnitudeScaledSigns(config["zeros"])
    if config["stop_at_accuracy"] is not None:
        require_number("stop_at_accuracy", config["stop_at_accuracy"], above=0, at_most=1)


def require_feasible_run(config: Config) -> None:
    """Check the size and the schedule of a new run, or of a resume that changes `rounds`. Stored runs are exempt.

    Args:
        config: a config that has passed `validate_values`.

    Raises:
        ValueError: if `rounds`, `training.epochs`, `training.steps` or `devices` exceeds its limit, or if a cosine
            schedule would make the learning rate 0 in some round.
    """
    flat = flatten(config)
    for key, maximum in _MAX_VALUES.items():
        if flat[key] is not None and flat[key] > maximum:
            raise ValueError(f"{key} must be at most {maximum}, got {key}={flat[key]}")
    schedule, rounds = config["schedule"], config["rounds"]
    if schedule["_target_"] == _COSINE_TARGET and schedule.get("final") == 0:
        require_count("schedule.rounds", schedule_rounds := schedule.get("rounds"))
        if rounds > schedule_rounds:
            raise ValueError(
                f"rounds={rounds} exceeds schedule.rounds={schedule_rounds}, after which a cosine schedule with "
                f"schedule.final=0 has a learning rate of 0. Set rounds to at most {schedule_rounds}, or start a run "
                f"with schedule.rounds={rounds} or schedule.final above 0"
            )


def find_unused_overrides(config: Config, overridden_keys: Collection[str]) -> dict[str, str]:
    """Return an error message for each of `overridden_keys` that has no effect in this run."""
    scheme, name = config["scheme"], get_short_name(config["scheme"]["_target_"])
    reasons = {
        "zeros": (config["encoder"] or scheme).get("zeros") != config["zeros"] and f"{name}'s encoder does not use it",
        "shards_per_device": config["partition"].get("shards_per_device") != config["shards_per_device"]
        and "it requires partition=shards",
        "conventions.keep_limit": "keep_limit" not in scheme and f"{name} always enforces the power limit",
        "scheme.cutoff": config["power_rule"] and "power_rule= replaces the power rule that it configures",
        "scheme.zeros": config["encoder"] and "encoder= replaces the encoder that it configures",
        "hold": config["stop_at_accuracy"] is None and "it requires stop_at_accuracy",
        "deadline_s": config["deadline_s"] and not config["computing"] and "computing is free; set computing=phone",
        "defense.trim": (config["defense"] or {}).get("rule") == "geometric_median" and "it requires rule=trimmed_mean",
        "training.epochs": config["training"]["steps"] and "training.steps replaces it",
        "cohort_memory_mb": config["backend"] != "batched" and "it requires backend=batched",
    }
    has_no_surface = name == "ris" and scheme.get("elements") == 0 and "elements=0 is no surface"
    reasons |= dict.fromkeys(("scheme.phase_bits", "scheme.x_m", "scheme.y_m", "scheme.carrier_hz"), has_no_surface)
    reasons |= {key: OBJECT_REMEDY for key in overridden_keys if key.split(".")[1:2] == ["given"]}
    target = config["optimizer"]["_target_"]
    for setting, parameter in (("learning_rate", "lr"), ("momentum", "momentum"), ("weight_decay", "weight_decay")):
        key = f"training.{setting}"
        may_be_unsupported = key in overridden_keys and parameter != "lr" and target != "torch.optim.SGD"
        if parameter in config["optimizer"]:
            reasons[key] = f"optimizer.{parameter} replaces it"
        elif may_be_unsupported and parameter not in get_parameters(get_object(target)):
            reasons[key] = f"{get_short_name(target)} has no such parameter"
    unused = [key for key, reason in reasons.items() if reason and key in overridden_keys]
    return {key: f"{key}={flatten(config).get(key)} has no effect: {reasons[key]}" for key in unused}
