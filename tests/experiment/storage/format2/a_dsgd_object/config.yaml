seed: 0
rounds: 2
devices: 3
devices_per_round: null
evaluate_every: 1
stop_at_accuracy: null
hold: 1
validation: 0.0
training:
  learning_rate: 0.1
  epochs: 1
  batch_size: 32
  momentum: 0.0
  weight_decay: 0.0
device: auto
precision: float32
workers: 1
round_timeout_s: 3600
output_dir: a_dsgd_object
resume: null
esn0_db: null
zeros: coin
shards_per_device: 2
conventions:
  keep_limit: true
  free_side_information: null
  block_symbols: null
transform: null
path_loss: null
power_rule: null
encoder: null
link:
  name: paper
  power_mw: null
  power_dbm: null
  noise_mw: null
  snr_db: null
  noise_dbm_per_hz: null
  noise_figure_db: null
  subcarrier_noise_dbm: null
  esn0_db: null
  bandwidth_hz: null
  block_symbols: null
  circuit_mw: null
  free_side_information: null
channel:
  _target_: floa_flower.radio.Channel
  path_loss: null
  subcarriers: 1
  estimation_error: 0.0
  phase_error_rad: 0.0
  timing_offset: 0.0
  fading:
    _target_: floa_flower.radio.Rayleigh
    correlation: 0.0
scheme:
  _target_: floa_flower.experiment.config.live.scheme.a_dsgd
  ratio: 2.0
  density: 0.5
  iterations: 30
  threshold: null
  cutoff: 0.8
  entries_per_symbol: 2
  power_mw: null
  power_dbm: null
  noise_mw: null
  snr_db: null
  noise_dbm_per_hz: null
  noise_figure_db: null
  subcarrier_noise_dbm: null
  esn0_db: null
  bandwidth_hz: null
  block_symbols: null
  circuit_mw: null
  free_side_information: null
dataset:
  _target_: floa_flower.experiment.data.datasets.digits
partition:
  _target_: floa_flower.experiment.data.partitions.iid
model:
  _target_: floa_flower.experiment.training.models.mlp
  hidden:
  - 4
optimizer:
  _target_: torch.optim.SGD
schedule:
  _target_: floa_flower.experiment.training.schedules.constant
loss:
  _target_: floa_flower.experiment.training.losses.CrossEntropy
strategy:
  _target_: flwr.serverapp.strategy.FedAvg
fading:
  _target_: floa_flower.radio.Rayleigh
  correlation: 0.0
