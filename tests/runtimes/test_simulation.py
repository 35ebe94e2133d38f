import pytest
import torch

from tests.runtimes.guides import DOCS, WITH_FEEDBACK, WITH_MEMORY, write_module

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(("device", "gpus"), [("cpu", 0), pytest.param("cuda", 0.5, marks=NEEDS_CUDA)])
def test_flwr_run_on_ray_gives_the_in_process_metrics_and_resumes(flower, floa, device, gpus):
    settings = f"devices_per_round=2 seed=5 model=cnn scheme=sca device={device}"
    assert floa(f"{settings} backend=flower devices=3 rounds=4 output_dir=in-process") == 0
    on_ray = f"--federation-config 'num-supernodes=3 client-resources-num-cpus=1 client-resources-num-gpus={gpus}'"
    overrides = f"{settings} rounds=2 output_dir={flower.directory}/ray"
    output = flower.run(flower.format_run_command(overrides, on_ray, app_directory=DOCS.parent))  # As documented.
    assert f"Results: {flower.directory}/ray" in output
    flower.run(flower.format_run_command(f"resume={flower.directory}/ray rounds=4", on_ray))
    assert flower.read_metrics("ray") == [pytest.approx(row) for row in flower.read_metrics("in-process")]


@pytest.mark.parametrize("settings", [WITH_MEMORY, WITH_FEEDBACK], ids=["memory", "feedback"])
def test_the_guides_components_give_the_same_metrics_on_ray_and_across_a_resume(flower, floa, settings):
    write_module("extending.md", flower.directory / "my_radio.py")
    components = f"{settings} devices_per_round=2 device=cpu"
    on_ray, path = "--federation-config 'num-supernodes=3 client-resources-num-cpus=1'", str(flower.directory)
    flower.run(
        flower.format_run_command(f"{components} rounds=3 output_dir={flower.directory}/ray", on_ray), PYTHONPATH=path
    )
    assert floa("resume=ray rounds=5") == floa(f"{components} devices=3 rounds=5 output_dir=in-process") == 0
    assert flower.read_metrics("ray") == [pytest.approx(row) for row in flower.read_metrics("in-process")]
