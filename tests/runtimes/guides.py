"""The code in the docs, as a reader would copy it."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
WITH_MEMORY = "scheme=baa encoder=my_radio.TopK power_rule=my_radio.EnergyQueue fading=tdl"
WITH_FEEDBACK = "scheme=baa encoder=my_radio.ServerMask selection=my_radio.GainAndAge link=cell"


def write_module(page, path):
    path.write_text("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)))


def list_commands(page):
    return re.findall(r"^floa\S* .*", (DOCS / page).read_text().replace("\\\n", ""), re.MULTILINE)
