import argparse
import logging

import pandas as pd

from benchmarks import plugin, radio, roles, rounds, workloads
from floa_flower.experiment.analysis.tables import format_markdown
from floa_flower.experiment.errors import exit_on_run_error

PARTS = {
    "schemes": radio.time_schemes,
    "beside_baa": radio.compare_with_baa,
    "low_rank": radio.time_low_rank,
    "surfaces": radio.time_surfaces,
    "many_devices": radio.time_misaligned_devices,
    "radio_baselines": radio.compare_with_baselines,
    "roles": roles.time_roles,
    "scheduling": roles.time_scheduling,
    "strategy": plugin.time_strategy,
    "client": plugin.time_client,
    "memory": plugin.measure_memory,
    "startup": plugin.time_startup,
    "rounds": rounds.time_rounds,
    "workloads": workloads.time_workloads,
    "devices": rounds.time_device_counts,
    "studies": rounds.time_studies,
    "ray": rounds.time_rounds_on_ray,
}

parser = argparse.ArgumentParser("python -m benchmarks", description="rounds, devices and ray need MNIST.")
parser.add_argument("--only", action="append", choices=PARTS, help="run only this part; may be repeated")
with exit_on_run_error():
    for name in parser.parse_args().only or PARTS:
        logging.getLogger("flwr").setLevel(logging.ERROR)
        print(f"\n{name}\n\n{format_markdown(pd.DataFrame(PARTS[name]()))}", flush=True)
