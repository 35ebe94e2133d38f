"""LoRA fine-tuning over the air. The lines marked `radio` are all that differ from a plain Flower app.

A pretrained text encoder learns which package of Python's standard library a docstring is from.
"""

import ast
import random
import sysconfig
from functools import cache
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from floa_flower import OverTheAir, over_the_air_mod, schemes  # radio

PACKAGES = ("asyncio", "email", "logging", "importlib")
TEST_SAMPLES, LOCAL_STEPS, BATCH_SIZE = 200, 4, 16

client_app = ClientApp(mods=[over_the_air_mod])  # radio
server_app = ServerApp()


@cache
def build_model(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    base = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(PACKAGES))
    return get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"]))


@cache
def load_samples(name: str) -> dict[str, torch.Tensor]:
    labels = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            nodes = ast.walk(ast.parse(path.read_bytes()))
            texts = (ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef))
            labels |= {text: label for text in texts if text}
    texts = random.Random(0).sample(list(labels), len(labels))
    tokenize = AutoTokenizer.from_pretrained(name)
    tokens = tokenize(texts, max_length=32, truncation=True, padding="max_length", return_tensors="pt")
    return {**tokens, "labels": torch.tensor([labels[text] for text in texts])}


@client_app.train()
def train(message: Message, context: Context) -> Message:
    name, node = context.run_config["model"], context.node_config
    model, samples = build_model(name).train(), load_samples(name)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    rows = torch.arange(TEST_SAMPLES + node["partition-id"], len(samples["labels"]), node["num-partitions"])
    torch.manual_seed(1000 * message.content["config"]["server-round"] + node["partition-id"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for batch in rows[torch.randperm(len(rows))].split(BATCH_SIZE)[:LOCAL_STEPS]:
        optimizer.zero_grad()
        model(**{key: tensor[batch] for key, tensor in samples.items()}).loss.backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(rows)})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    name, round_count = context.run_config["model"], context.run_config["num-server-rounds"]
    model, test = build_model(name), {key: tensor[:TEST_SAMPLES] for key, tensor in load_samples(name).items()}

    @torch.no_grad()
    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
        model.load_state_dict(arrays.to_torch_state_dict())
        is_correct = model.eval()(**test).logits.argmax(1) == test["labels"]
        return MetricRecord({"accuracy": is_correct.float().mean().item()})

    strategy = FedAvg(fraction_evaluate=0.0)
    frozen = [key for key, parameter in model.named_parameters() if not parameter.requires_grad]  # radio
    strategy = OverTheAir(strategy, schemes.baa(), seed=0, frozen=frozen)  # radio
    result = strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=round_count, evaluate_fn=evaluate)
    print(f"Final accuracy: {result.evaluate_metrics_serverapp[round_count]['accuracy']:.3f}")
