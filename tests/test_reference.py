import re
from importlib import import_module
from pathlib import Path

MODULES = ("", ".schemes", ".experiment", ".radio", ".radio.misaligned", ".rounds", ".channels")


def test_the_reference_has_every_public_name_and_no_other():
    text = (Path(__file__).parents[1] / "docs/reference.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"`(\w+)[`(]", text)) - {"floa_flower", "help", "simulation", "aggregate"}
    public = {name for module in MODULES for name in import_module(f"floa_flower{module}").__all__}
    assert listed == public | {"MoaaBounds", "MisalignedBounds"}
