"""A fingerprint changes with anything that an object computes with, and with nothing else."""

import importlib
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from floa_flower.identity.fingerprint import compute_fingerprint

TEMPLATES = {
    "helper function": "def helper(x): return x * {}\ndef value(x): return helper(x)",
    "helper in a comprehension": "def helper(x): return x * {}\ndef value(xs): return [helper(x) for x in xs]",
    "cached helper": "from functools import cache\n@cache\ndef helper(): return {}\ndef value(): return helper()",
    "global container": "import numpy\nTABLE = dict(a=[numpy.full(5000, {})])\ndef value(): return TABLE",
    "keyword default": "def value(*, a=({},)): return a",
    "closure": "def build(a): return lambda: a\nvalue = build([{}])",
    "class attribute": "class A: gain = {}\nclass B(A): pass\nvalue = B()",
    "static method": "class A:\n @staticmethod\n def f(): return {}\nvalue = A()",
    "property": "class A:\n @property\n def f(self): return {}\nvalue = A()",
    "slot": "class A: __slots__ = ('a',)\nvalue = A()\nvalue.a = {}",
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass A: a: tuple = (0, {})\nvalue = A()",
    "partial": "import functools\nvalue = functools.partial(round, ndigits={})",
    "generator": "import numpy\nvalue = numpy.random.default_rng({})",
    "set": "value = set(['a', 'b', {}])",
    "other module": "import helpers\ndef value(): return helpers.compute()",
    "module as an argument": "import helpers\ndef use(m): return m.compute()\ndef value(): return use(helpers)",
    "module as an attribute": "import helpers, types\nvalue = types.SimpleNamespace(module=helpers)",
    "wrapped partial": "import functools as f\nvalue = f.update_wrapper(f.partial(round, ndigits={}), round)",
    "import in a function": "def value():\n from helpers import compute\n return compute()",
}


@pytest.fixture
def load_value(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(template, number):
        (tmp_path / "subject.py").write_text(template.format(number))
        (tmp_path / "helpers.py").write_text(f"def compute(): return {number}")
        unload()
        return importlib.import_module("subject").value

    def unload():
        importlib.invalidate_caches()
        for name in ("subject", "helpers"):
            sys.modules.pop(name, None)

    yield load
    unload()


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_change_is_noticed_and_a_comment_is_not(load_value, name):
    first = compute_fingerprint(load_value(TEMPLATES[name], 1))
    commented = compute_fingerprint(load_value("# A comment.\n\n" + TEMPLATES[name], 1))
    changed = compute_fingerprint(load_value(TEMPLATES[name], 2))
    for python in (first.python, "another interpreter"):
        assert replace(first, python=python).matches(commented)
        assert not replace(first, python=python).matches(changed)


def test_the_loaded_code_counts_and_not_a_later_edit(load_value, tmp_path):
    loaded = load_value(TEMPLATES["helper function"], 3)
    (tmp_path / "subject.py").write_text(TEMPLATES["helper function"].format(4))
    assert not compute_fingerprint(loaded).matches(compute_fingerprint(load_value(TEMPLATES["helper function"], 4)))


def test_a_cache_that_the_code_fills_is_not_a_change(load_value):
    function = load_value("CACHE = dict()\ndef value(key): CACHE[key] = {}", 1)
    before = compute_fingerprint(function)
    function("key")
    assert before.matches(compute_fingerprint(function))


def test_a_recurrent_layer_can_be_compared():
    nn = pytest.importorskip("torch").nn
    assert compute_fingerprint(nn.LSTM(2, 3), []).matches(compute_fingerprint(nn.LSTM(2, 3), []))


def test_an_object_that_cannot_be_read_matches_nothing():
    fingerprint = compute_fingerprint(partial(np.add, (number for number in range(3))))
    assert fingerprint.unreadable == "generator" and not fingerprint.matches(fingerprint)


def test_every_setting_and_hook_of_a_torch_layer_counts():
    nn = pytest.importorskip("torch").nn

    def build_layer(scale_factor=2, gain=1):
        layer = nn.Upsample(scale_factor=scale_factor)
        layer.register_forward_hook(lambda module, inputs, outputs: gain * outputs)
        return compute_fingerprint(layer)

    assert [build_layer().matches(other) for other in (build_layer(), build_layer(3), build_layer(gain=2))] == [1, 0, 0]
