"""Migration of format 2, so that a stored run reports and resumes with its original settings."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from zlib import crc32

from floa_flower.experiment.config import object_registry
from floa_flower.experiment.config.pinned import set_value
from floa_flower.experiment.config.scheme import build_scheme
from floa_flower.experiment.config.values import LABEL_KEY, PINNED, Config, flatten, get_short_name, list_targets
from floa_flower.experiment.errors import RunError
from floa_flower.radio import Replay, Scheme, SparseProjection
from floa_flower.radio.description import describe
from floa_flower.radio.memory import NAMESPACES

CHECKSUMS = "format2"  # The fingerprint that contains format 2's other checksums.
SCHEME = "the scheme"
_LOCAL_SGD = "floa_flower.experiment.training.algorithms.ClientAlgorithm"
_RADIO = ("scheme", "encoder", "power_rule", "channel")
_MEMORY_OWNERS = {
    **dict.fromkeys(("usual", "lowest", "highest", "gain", "direction"), ()),  # The sketch's former guard.
    "ceiling": ("alignment",),
    "amplitude": ("power_rule",),
}


def migrate_config(old: Config) -> Config:
    """Add the keys of format 3, and pin each setting whose default now gives another result."""
    if "scheme" not in old or "optimize_bypassing" in old:
        return old
    config: Config = {"uint8_inputs": None, "optimize_bypassing": None, "schedule_scales_vote": True}
    config |= {"backend": "batched", "cohort_memory_mb": None, "send_frozen": False, "evaluate_devices": False}
    config |= {"task": None, "metrics": None, "algorithm": {"_target_": _LOCAL_SGD, LABEL_KEY: "local_sgd"}}
    config |= {"selection": {"_target_": "floa_flower.rounds.RandomSelection", LABEL_KEY: "random"}, "deadline_s": None}
    config |= dict.fromkeys(("computing", "downlink", "attack", "defense", "interference", "privacy"))
    config["statistics"] = "exact"
    text = json.dumps(old).replace('"floa_flower.experiment.config.live.', f'"{object_registry.__name__}.')
    config |= json.loads(text)
    config["link"]["edge_snr_db"] = config["link"]["pilot_symbols"] = config["training"]["steps"] = None
    values = flatten(config)
    targets = {key.removesuffix("._target_"): value for key, value in values.items() if key.endswith("._target_")}
    builtins = {group: _get_builtin_name(target) for group, target in targets.items()}
    pinned: dict[str, Any] = {"conventions.divide_by": None, "backend": "flower"}
    if config["link"]["name"] == "cell":
        pinned |= dict.fromkeys(("computing", "downlink", "link.pilot_symbols"))
    is_a_dsgd = targets["scheme"] in ("floa_flower.schemes.a_dsgd", f"{object_registry.__name__}.scheme.a_dsgd")
    is_a_dsgd = is_a_dsgd and "iterations" in config["scheme"]  # The recipe, and not a Scheme object of that name.
    if is_a_dsgd and not config["encoder"]:
        pinned["scheme.resend"] = False
    if builtins.get("encoder") == "SparseProjection":
        pinned["encoder.resend"] = False
    if builtins["model"] is None:
        pinned["send_frozen"] = True
    if builtins["scheme"] in (None, "baa", "rotated") and values.get("scheme.divide_by") == "all":
        pinned["scheme.divide_by"] = "all"
    if values["channel.timing_offset"]:
        pinned["channel.carrier_index"] = 0
    if builtins["fading"] == "Replay":
        pinned |= {"fading.allow_ambiguous": True, "channel.fading.allow_ambiguous": True}
    if builtins["dataset"] in (None, "arrays"):
        pinned["uint8_inputs"] = "pixels"
    if builtins["model"] is None and not targets["strategy"].endswith(("strategy.FedAvg", "strategy.FedProx")):
        pinned["optimize_bypassing"] = True
    if builtins["schedule"] != "constant" and builtins["scheme"] in (None, "obda", "fsk_vote"):
        pinned["schedule_scales_vote"] = False
    added: dict[str, Any] = {"partition.min_samples": 1} if builtins["partition"] == "dirichlet" else {}
    if is_a_dsgd and config["encoder"]:
        added["scheme.resend"] = True
    for key, value in values.items():  # The descriptions of objects list every field.
        parent = key.rpartition(".")[0]
        if key.endswith(".kind") and value == "Replay":
            added[f"{parent}.allow_ambiguous"] = False
        elif key.endswith(".kind") and value == "Link":
            added[f"{parent}.pilot_symbols"] = 0.0
        elif key.endswith(".kind") and value == "SparseProjection":
            added[f"{parent}.resend"] = False
        elif ".given." in key and key.endswith(".timing_offset") and value:
            added[f"{parent}.carrier_index"] = 0
    for key, value in (pinned | added).items():
        set_value(config, key, value)
    return config | {PINNED: list(pinned)}


def migrate_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    """Migrate the fields of a checkpoint, its arrays included."""
    state, memory = dict(state), {}
    fingerprints = migrate_checksums(state.pop("checksums", {}))
    for key, array in state.get("memory", {}).items():
        owner, _, name = key.partition("/")
        if owner != "server" or name.startswith("float16 remainder/"):
            memory[key] = array
        else:  # All components shared one dict, and a custom component may have written any key.
            is_known = name in _MEMORY_OWNERS and all(map(_get_builtin_name, list_targets(state["config"], _RADIO)))
            namespaces = _MEMORY_OWNERS[name] if is_known else NAMESPACES
            memory |= {f"server/{namespace}/{name}": array for namespace in namespaces}
    return state | {
        "config": migrate_config(state["config"]),
        "memory": memory,
        "fingerprints": fingerprints,
        "device_totals": {device: [*totals, 0.0, 0] for device, totals in state["device_totals"].items()},
    }


def migrate_checksums(checksums: Mapping[str, int]) -> dict[str, Any]:
    """Convert `checksums` to fingerprints. Only the data's checksum has the same definition in format 3."""
    return {"data": checksums["the data"], CHECKSUMS: dict(checksums)} if checksums else {}


def pin_recipe_defaults(config: Config, fingerprints: Mapping[str, Any]) -> Config:
    """Pin the old defaults of a built-in recipe that a user's recipe calls: divide_by="all" and resend=False."""
    if (expected := fingerprints.get(CHECKSUMS, {}).get(SCHEME)) is None or "given" in config["scheme"]:
        return config
    for candidate in (config, _pin_scheme_setting(config, "divide_by", "all")):
        with suppress(RunError):
            if compute_scheme_checksum(scheme := build_scheme(candidate)) == expected:
                if isinstance(scheme.encoder, SparseProjection) and scheme.encoder.resend:  # The checksum omits it.
                    candidate = _pin_scheme_setting(candidate, "resend", False)
                    build_scheme(candidate)  # It raises if the recipe does not forward `resend`.
                return candidate
    return config


def _pin_scheme_setting(config: Config, name: str, value: object) -> Config:
    return config | {"scheme": config["scheme"] | {name: value}, PINNED: [*config[PINNED], f"scheme.{name}"]}


def migrate_conditions(conditions: dict[str, Any]) -> dict[str, Any]:
    """State that a timing offset counted subcarriers from the edge of the band."""
    channel = conditions.get("channel", "")
    has_offset = "timing_offset=" in channel and not re.search(r"offset=0(.0)?\)$", channel)
    return conditions | ({"carrier_index": 0} if has_offset else {})


def migrate_symbols(row: Any, conditions: Mapping[str, Any]) -> Any:
    """Return the `symbols` of a row or a table in whole resource blocks, which only its airtime counted."""
    return row["airtime_s"] * conditions["bandwidth_hz"] if conditions.get("block_symbols", 1) > 1 else row["symbols"]


def compute_scheme_checksum(scheme: Scheme) -> int:
    """Return the checksum that is stored under SCHEME. It omits the newer fields, unless they change the result."""
    description, channel = describe(scheme, with_link=True), scheme.link.channel
    for component in (description["encoder"], description["uplink"].get("link", {})):
        if component.get("_target_") in ("SparseProjection", "Link"):
            component.pop("resend", None), component.pop("pilot_symbols", None)
    with suppress(KeyError):
        fields = description["uplink"]["link"]["channel"]
        if not channel.timing_offset or channel.carrier_index == 0:
            del fields["carrier_index"]
        for name in ("columns", "total_subcarriers", "allow_ambiguous") if isinstance(channel.fading, Replay) else ():
            del fields["fading"][name]
    return crc32(re.sub(r" at 0x\w+", "", str(description)).encode())


def _get_builtin_name(target: str) -> str | None:
    is_builtin = target.startswith("floa_flower.") and object_registry.__name__ not in target
    return get_short_name(target) if is_builtin else None
