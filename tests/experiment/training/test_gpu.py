import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from floa_flower.experiment import run, sweep

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("model", ["mlp", "cifar_cnn"])
def test_a_gpu_trains_the_model_that_a_cpu_does(model, tmp_path):
    for device in ("cpu", "cuda"):
        settings = ("scheme=baa", "rounds=2", "training.batch_size=null", f"model={model}", f"device={device}")
        run(*settings, output_dir=tmp_path / device)
    on_cpu, on_gpu = (dict(np.load(tmp_path / device / "model.npz")) for device in ("cpu", "cuda"))
    torch.testing.assert_close(on_gpu, on_cpu, atol=1e-6, rtol=0)


def test_a_seed_fixes_a_run_across_a_resume(tmp_path):
    settings = ("model=cnn", "device=cuda", "scheme=sca")
    uninterrupted = run(*settings, "rounds=4", output_dir=tmp_path / "uninterrupted")
    run(*settings, "rounds=2", output_dir=tmp_path / "resumed")
    assert list(run(f"resume={tmp_path / 'resumed'}", "rounds=4")["loss"]) == list(uninterrupted["loss"])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("original_device", ["cpu", "cuda"])
def test_objects_on_either_device_stay_on_it(device, original_device, tmp_path):
    module = nn.Sequential(nn.Linear(8, 3), nn.Dropout()).to(original_device)
    pair = torch.randn(90, 8, device=original_device), torch.arange(90, device=original_device) % 3
    weight, rng_state = module[0].weight.clone(), torch.cuda.get_rng_state()
    run("rounds=2", f"device={device}", model=module, dataset=(pair, pair), output_dir=tmp_path)
    assert torch.equal(module[0].weight, weight) and torch.equal(torch.cuda.get_rng_state(), rng_state)
    assert not torch.backends.cudnn.deterministic and torch.backends.cudnn.allow_tf32


def test_a_sweep_may_mix_the_devices(tmp_path):
    rows = sweep("device=cpu,cuda", "scheme=ideal", "rounds=1", "workers=2", output_dir=tmp_path)
    assert rows["loss"][0] == pytest.approx(rows["loss"][1], rel=1e-5)


def test_one_program_may_run_and_sweep_on_the_cpu_repeatedly(tmp_path):
    program = """
from floa_flower.experiment import run, sweep
for call, seeds in [(sweep, "0,1"), (run, "0"), (run, "0"), (sweep, "0,1")]:
    print(call("device=cpu", "workers=2", "rounds=1", f"seed={seeds}", progress=False)["loss"][0])
"""
    losses = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).split()
    assert len(losses) == 4 and len(set(losses)) == 1
