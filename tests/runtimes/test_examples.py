import re
import runpy
from pathlib import Path

import pytest

from floa_flower import InProcessGrid

ROOT = Path(__file__).parents[2]
APPS = {
    "pytorch_batchnorm": "batchnorm_app",
    "sklearn_classic": "logistic_app",
    "custom_scheme": "regression_app",
}


def parse_final_accuracy(output):
    return float(re.search(r"Final accuracy: ([\d.]+)", output)[1])


@pytest.mark.parametrize("example", APPS)
def test_an_example_learns_in_process(example, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples" / example)
    app = runpy.run_module(APPS[example])
    with InProcessGrid(app["client_app"], 4) as grid:
        app["server_app"](grid, grid.context)
    assert parse_final_accuracy(capsys.readouterr().out) > 0.8


def test_the_lora_example_sends_only_its_adapters(monkeypatch, tmp_path, caplog):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "message", "logger", "module", "future", "header"]
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples/peft_lora")
    app = runpy.run_module("lora_app")
    with InProcessGrid(app["client_app"], 4, run_config={"model": str(tmp_path), "num-server-rounds": 2}) as grid:
        app["server_app"](grid, grid.context)
    symbols, side_symbols = (
        float(re.search(rf"'radio-{key}': ([\d.]+)", caplog.text)[1]) for key in ("symbols", "side-symbols")
    )
    assert symbols - side_symbols == pytest.approx(
        2 * 2 * 4 * 16 + 4 * 17
    )  # Two adapters of rank 4, and the classifier.
    assert "rejects" not in caplog.text and "2 rounds, 0 of them silent" in caplog.text


@pytest.mark.parametrize("example", ["pytorch_batchnorm", "custom_scheme"])
def test_an_example_learns_under_flwr_run(example, flower):
    options = "--stream --federation-config 'num-supernodes=4 client-resources-num-cpus=1'"
    output = flower.run(f"flwr run {ROOT}/examples/{example} {options}")
    assert parse_final_accuracy(output) > 0.8 and "radio-energy-j" in output


def test_the_classic_example_learns_under_run_simulation(flower):
    code = "import logistic_app as a; from flwr.simulation import run_simulation as r; r(a.server_app, a.client_app, 4)"
    output = flower.run(f"python -c '{code}'", PYTHONPATH=str(ROOT / "examples/sklearn_classic"))
    assert parse_final_accuracy(output) > 0.8 and "radio-energy-j" in output


def test_the_classic_example_learns_under_start_server_and_start_client(flower):
    port, path = flower.find_free_port(), str(ROOT / "examples/sklearn_classic")
    start = f'import flwr, logistic_app as a; address = "127.0.0.1:{port}"'
    serve = (
        "c = a.server_fn(None); flwr.server.start_server(server_address=address, config=c.config, strategy=c.strategy)"
    )
    server = flower.start("server", f"python -c '{start}; {serve}'", PYTHONPATH=path)
    flower.wait_for_port(port)
    for index in range(2):
        client = f"a.OverTheAirClient(a.DigitsClient({index}, 2), {index})"
        join = f"flwr.client.start_client(server_address=address, client={client})"
        flower.start(f"client{index}", f"python -c '{start}; {join}'", PYTHONPATH=path)
    assert server.wait(180) == 0
    assert parse_final_accuracy(flower.read_log("server")) > 0.8 and "radio-energy-j" in flower.read_log("server")
