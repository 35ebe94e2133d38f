seed: 0
rounds: 2
devices: 4
devices_per_round: 3
stop_at_accuracy: null
training:
  learning_rate: 0.01
  epochs: 1
  batch_size: 128
  momentum: 0.5
device: auto
precision: float32
workers: 1
round_timeout_s: 3600
output_dir: /tmp/runs/sca
resume: null
esn0_db: 0
zeros: coin
shards_per_device: 5
path_loss: null
power_rule: null
encoder: null
channel:
  _target_: floa_flower.radio.Channel
  fading:
    _target_: floa_flower.radio.Rician
    k_factor: 3.0
    correlation: 0.0
  path_loss: null
  subcarriers: 1
  estimation_error: 0.0
scheme:
  _target_: floa_flower.schemes.sca
  esn0_db: 0
  noise_mw: null
  packet_length: 260
  max_delay: 0.9
  power_mw: 10.0
  antennas: 5
  solver: multistart
  receiver: ml
  channel:
    _target_: floa_flower.radio.Channel
    fading:
      _target_: floa_flower.radio.Rician
      k_factor: 3.0
      correlation: 0.0
    path_loss: null
    subcarriers: 1
    estimation_error: 0.0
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
  _target_: floa_flower.radio.Rician
  k_factor: 3.0
  correlation: 0.0
