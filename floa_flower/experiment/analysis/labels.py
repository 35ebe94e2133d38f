"""The text that figures and LaTeX tables show for schemes, settings and columns."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from floa_flower.experiment.analysis.runs import NO_VALUE, format_value
from floa_flower.experiment.config.values import get_short_name

PUBLISHED_NAMES = {
    "ideal": "Ideal",
    "paa": "MOAA-PAA",
    "iaa": "MOAA-IAA",
    "baa": "BAA",
    "bev": "BEV-SGD",
    "obda": "OBDA",
    "cotaf": "COTAF",
    "rotated": "Rotated signs",
    "sketched": "Sketched",
    "a_dsgd": "A-DSGD",
    "low_rank": "PowerSGD",
    "digital": "Digital QSGD",
    "beamforming": "Beamforming",
    "blind": "Blind FEEL",
    "fsk_vote": "FSK-MV",
    "ris": "RIS-FL",
    "hierarchical": "Hierarchical",
    "sca": "SCA",
    "joint_lmmse": "Joint LMMSE",
    "aligned_ml": "Aligned ML",
    "aligned_sample": "Aligned sample",
    "unequalized_ml": "Unequalized ML",
    "synchronous": "Synchronous",
}
_TITLES = {
    "accuracy": "Test accuracy",
    "loss": "Test loss",
    "train_loss": "Training loss",
    "r2": "Test R²",
    "rmse": "Test RMSE",
    "mae": "Test MAE",
    "f1": "F1 score",
    "roc_auc": "ROC AUC",
    "attack.fraction": "Fraction of attackers",
    "mse": "MSE",
    "nmse": "Normalized MSE",
    "predicted_mse": "Predicted MSE",
    "channel_mse": "Channel's MSE",
    "airtime_s": "Airtime (s)",
    "energy_j": "Uplink energy (J)",
    "latency_s": "Latency (s)",
    "total_energy_j": "Total energy (J)",
    "seconds": "Simulation time (s)",
    "snr_db": "SNR (dB)",
    "edge_snr_db": "Edge SNR (dB)",
    "received_snr_db": "Received SNR (dB)",
    "esn0_db": "Es/N0 (dB)",
    "power_mw": "Power limit (mW)",
    "power_dbm": "Power limit (dBm)",
    "noise_mw": "Noise (mW)",
}
_UNITS = {"s": "s", "j": "J", "db": "dB", "dbm": "dBm", "mw": "mW", "hz": "Hz", "m": "m", "rad": "rad"}
_APP_CHANNEL_KEY = "link.channel"  # An app records its channel as one repr.


@dataclass(frozen=True)
class Labels:
    """The user's labels, with published names and standard titles as defaults.

    Attributes:
        texts: The label of a scheme, config, column, key or setting's value.
        original_names: The original name of each scheme that the `scheme` column has renamed.
        app_configs: The configs that Flower apps recorded.
    """

    texts: Mapping[str, str] = field(default_factory=dict)
    original_names: Mapping[str, str] = field(default_factory=dict)
    app_configs: Collection[str] = ()

    def get_original_name(self, scheme: str) -> str:
        """Return the name that determines the colour and marker of `scheme`."""
        return self.original_names.get(scheme, scheme)

    def get_custom_title(self, column: str) -> str | None:
        """Return the user's label for `column`, by its full or short name."""
        return self.texts.get(column) or self.texts.get(get_short_name(column))

    def format_qualified_title(self, column: str, qualifier: str) -> str:
        """Return the title of `column` with `qualifier` before its unit."""
        name, unit = _split_unit(self.format_title(column))
        return f"{name} {qualifier}" + (f" ({unit})" if unit else "")

    def format_title(self, column: str) -> str:
        """Return the axis title of a column or key, with its unit in parentheses."""
        if title := self.get_custom_title(column) or _TITLES.get(column) or _TITLES.get(get_short_name(column)):
            return title
        if column.endswith("_to_target"):
            return self.format_qualified_title(column.removesuffix("_to_target"), "to the target")
        *words, last = get_short_name(column).split("_")
        return f"{' '.join(words).capitalize()} ({_UNITS[last]})" if words and last in _UNITS else _to_sentence(column)

    def format_value(self, value: Any) -> str:
        """Return the text of a setting's value."""
        return self.texts.get(value, value) if isinstance(value, str) else format_value(value).replace("-", "\u2212")

    def format_setting(self, key: str, value: Any) -> str:
        """Return text such as "SNR = 10 dB". A value that the user has labelled is shown without its key."""
        if isinstance(value, str) and value in self.texts:
            return self.texts[value]
        name, unit = _split_unit(self.format_title(key))
        return f"{name} = {self.format_value(value)} {'' if isinstance(value, str) else unit}".rstrip()

    def format_schemes(self, schemes: Collection[str]) -> dict[str, str]:
        """Return the text of each scheme. Schemes that would share one get their name appended."""
        texts = {name: self.texts.get(name) or PUBLISHED_NAMES.get(name, name) for name in schemes}
        values = list(texts.values())
        return {
            name: f"{text} ({name})" if values.count(text) > 1 and text != name else text
            for name, text in texts.items()
        }

    def format_series(self, table: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
        """Return the `scheme`, `settings` and full `name` of each row's series, with the index of `table`.

        The settings are those of `keys` that differ among the rows of one scheme or app's label.
        """
        schemes, is_app = self.format_schemes(table["scheme"].unique()), table["config"].isin(self.app_configs)
        texts = pd.DataFrame({"scheme": table["scheme"].map(schemes), "settings": ""})
        for (scheme, has_apps), rows in table.groupby([table["scheme"], is_app], sort=False):
            configs = rows.drop_duplicates("config").set_index("config")
            columns = [self._format_varied_key(configs[key], key, keys) for key in keys if key != "scheme"]
            origin = "app" if has_apps and not is_app[table["scheme"] == scheme].all() else ""
            settings = {
                config: ", ".join(filter(None, [origin, *(column.get(config) for column in columns)]))
                for config in configs.index
            }
            texts.loc[rows.index, "settings"] = rows["config"].map(settings)
        names = texts["scheme"] + (", " + texts["settings"]).where(texts["settings"] != "", "")
        custom = {config: self.texts[config] for config in set(table["config"]) - set(schemes) if config in self.texts}
        counts = Counter(custom.values())
        custom_names = {config: text if counts[text] == 1 else f"{text} ({config})" for config, text in custom.items()}
        return texts.assign(name=table["config"].map(custom_names).astype(object).fillna(names))

    def _format_varied_key(self, values: pd.Series, key: str, keys: Sequence[str]) -> dict[Any, str]:
        """Return the text of `key` for each config in the index of `values`, or {} if all have the same value."""
        if values.nunique(dropna=False) < 2:
            return {}
        values = values[values.notna() & (values != NO_VALUE)]
        if key == _APP_CHANNEL_KEY and (differences := _find_differing_fields(values)):
            return differences
        texts = {config: self.format_setting(key, value) for config, value in values.items()}
        is_ambiguous = sum(get_short_name(other) == get_short_name(key) for other in keys) > 1 and key not in self.texts
        if is_ambiguous or len(set(texts.values())) < values.nunique():
            return {config: f"{key} = {format_value(value)}" for config, value in values.items()}
        return texts


def _split_unit(title: str) -> tuple[str, str]:
    match = re.fullmatch(r"(.+) \((\w+)\)", title)
    return (match[1], match[2]) if match else (title, "")


def _to_sentence(column: str) -> str:
    return get_short_name(column).replace("_", " ").capitalize()


def _find_differing_fields(reprs: pd.Series) -> dict[Any, str]:
    """Reduce each repr to its fields that not all share. Return {} if those do not distinguish the reprs."""
    fields = {config: re.findall(r"\w+=[^,()]+", str(text)) for config, text in reprs.items()}
    texts = {
        config: ", ".join(
            item.replace("=", " = ") for item in items if not all(item in other for other in fields.values())
        )
        for config, items in fields.items()
    }
    return texts if len(set(texts.values())) == reprs.nunique() else {}
