import shutil
import subprocess

import pandas as pd
import pytest

from floa_flower.experiment.analysis import tables


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.9, 0.91234, 1.0], ["0.900", "0.912", "1.000"]),
        ([12.345, 0.5, 0], ["12.35", "0.50", "0.00"]),
        ([3, 1200], ["3", "1200"]),
        ([2e7, 1234.0], ["2.00e+07", "1.23e+03"]),
        ([0.002, 0.00031], ["2.00e-03", "3.10e-04"]),
    ],
)
def test_a_column_has_one_notation_and_one_number_of_decimals(values, expected):
    assert tables.format_numbers(values) == expected


def test_an_interval_has_the_decimals_and_the_exponent_of_its_mean():
    table = pd.DataFrame({"accuracy": [0.9], "accuracy_ci95": 0.00123, "symbols": 2e7, "symbols_ci95": 5e5})
    assert r"$0.900 \pm 0.001$ & $(2.00 \pm 0.05) \times 10^{7}$" in tables.format_latex(table)
    assert "| 0.9000   | 0.0012 " in tables.format_markdown(table)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="requires pdflatex")
def test_latex_compiles_without_packages(tmp_path):
    names = ["[a] 5% & $x_1^2$ #{}~\\", "*\u03b5 ≤ 8, \u03a9, \u03bb, \u221210 dB", 'R² <"b"> | ü']
    table = pd.DataFrame({"config": names, "a_b": [1e-9, float("inf"), None], "a_b_ci95": 1e-10})
    tables.save_table(table, tmp_path, "table")
    (tmp_path / "paper.tex").write_text(r"\documentclass{article}\begin{document}\input{table}\end{document}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace", timeout=60)
    assert result.returncode == 0, result.stdout
