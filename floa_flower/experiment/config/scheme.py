"""Construction of a config's scheme on the config's link."""

import json
from dataclasses import replace
from functools import lru_cache

from floa_flower.experiment.config.compose import get_overridden_link_keys
from floa_flower.experiment.config.options import COMPONENT_GROUPS, LINK_KEYS
from floa_flower.experiment.config.values import PINNED, Config, bind_target, build_target, get_label, get_parameters
from floa_flower.experiment.errors import RunError, wrap_errors
from floa_flower.radio import Channel, IdealUplink, Link, Scheme
from floa_flower.validation import require_instance

# These affect only the reported costs, so they can be applied to the link of any recipe.
_ACCOUNTING_KEYS = ("block_symbols", "free_side_information", "pilot_symbols")


@lru_cache(maxsize=1)
def get_scheme(config_json: str) -> Scheme:
    """Return the process's scheme for a config in JSON. A forked worker inherits it, so it is never pickled."""
    return build_scheme(json.loads(config_json))


def build_scheme(config: Config) -> Scheme:
    """Build the scheme of `config`. Raise RunError if a link setting or a component cannot be applied to it."""
    node, name = config["scheme"], get_label(config["scheme"])
    inherited_keys = [key for key in (*LINK_KEYS, *COMPONENT_GROUPS) if node.get(key) is None]
    recipe = bind_target("scheme", {key: value for key, value in node.items() if key not in inherited_keys})
    link_keys = set(LINK_KEYS) - get_overridden_link_keys(config)
    shared = {key: config["link"][key] for key in link_keys if config["link"][key] is not None}
    shared |= {group: build_target(group, config[group]) for group in COMPONENT_GROUPS if config[group]}
    shared = {key: value for key, value in shared.items() if key in inherited_keys}
    with wrap_errors("link"):
        settings = {key: value for key, value in (shared | recipe.keywords).items() if key in (*LINK_KEYS, "channel")}
        has_absolute_gain = settings["channel"].has_absolute_gain
        if has_absolute_gain and PINNED in config and (snr_db := settings.pop("snr_db", None)) is not None:
            shared.pop("snr_db", None), recipe.keywords.pop("snr_db", None)  # A stored run keeps its noise power.
            shared["noise_mw"] = Link.of(**settings).power_mw / 10 ** (snr_db / 10)
        elif Link.of(**settings).esn0_db is not None and has_absolute_gain and PINNED not in config:
            raise ValueError(
                f"esn0_db={settings['esn0_db']} is relative to the transmit power, but the channel has an absolute "
                "gain; set link.edge_snr_db or link.noise_mw instead"
            )

    parameters = get_parameters(recipe.func)
    is_builtin = recipe.func.__module__.startswith("floa_flower.schemes")
    accepted = set(parameters)
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        accepted |= shared.keys() - ({"power_rule", "encoder"} if is_builtin else set())
    with wrap_errors("scheme"):
        scheme = recipe(**{key: value for key, value in shared.items() if key in accepted})
        require_instance(name, scheme, Scheme)
        scheme.require_size(rounds=config["rounds"], devices=config["devices"])
    if isinstance(scheme.uplink, IdealUplink):  # It has no radio, so it is valid in a sweep over any link setting.
        return scheme
    unapplied = {key: value for key, value in shared.items() if key not in accepted and value != Channel()}
    is_instance = "given" in node  # A Scheme object keeps its link, and ignores an experiment's conventions.
    for key, value in sorted(unapplied.items()):
        if key not in _ACCOUNTING_KEYS or (is_instance and value != config["conventions"].get(key)):
            reason = "it has no such parameter" if is_builtin else "it must be a recipe that forwards **link"
            raise RunError(f"scheme={name} cannot combine with {key}={value}: {reason}")
    if unapplied and not is_instance:
        return replace(scheme, uplink=replace(scheme.uplink, link=replace(scheme.link, **unapplied)))
    return scheme
