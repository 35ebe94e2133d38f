seed: 0
rounds: 2
devices: 4
devices_per_round: null
stop_at_accuracy: null
training:
  learning_rate: 0.1
  epochs: 1
  batch_size: 32
  momentum: 0.0
device: auto
precision: float32
workers: 1
round_timeout_s: 3600
output_dir: /tmp/runs/obda
resume: null
esn0_db: -20.0
zeros: coin
shards_per_device: 2
path_loss:
  _target_: floa_flower.radio.PathLoss
  exponent: 3.0
  nearest_m: 10.0
  farthest_m: 100.0
  reference_m: 50.0
  shadowing_db: 4.0
power_rule:
  _target_: floa_flower.radio.ThresholdRule
encoder: null
channel:
  _target_: floa_flower.radio.Channel
  fading:
    _target_: floa_flower.radio.Replay
    path: gains.csv
  path_loss:
    _target_: floa_flower.radio.PathLoss
    exponent: 3.0
    nearest_m: 10.0
    farthest_m: 100.0
    reference_m: 50.0
    shadowing_db: 4.0
  subcarriers: 1
  estimation_error: 0.0
scheme:
  _target_: floa_flower.schemes.obda
  power_mw: 10.0
  noise_mw: 0.0001
  cutoff: 0.1
  step: 0.0003
  zeros: coin
  entries_per_symbol: 1
  channel:
    _target_: floa_flower.radio.Channel
    fading:
      _target_: floa_flower.radio.Replay
      path: gains.csv
    path_loss:
      _target_: floa_flower.radio.PathLoss
      exponent: 3.0
      nearest_m: 10.0
      farthest_m: 100.0
      reference_m: 50.0
      shadowing_db: 4.0
    subcarriers: 1
    estimation_error: 0.0
  power_rule:
    _target_: floa_flower.radio.ThresholdRule
  encoder: null
dataset:
  _target_: floa_flower.experiment.datasets.digits
partition:
  _target_: floa_flower.experiment.partitions.iid
model:
  _target_: floa_flower.experiment.models.mlp
  hidden:
  - 4
fading:
  _target_: floa_flower.radio.Replay
  path: gains.csv
