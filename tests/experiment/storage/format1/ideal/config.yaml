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
output_dir: /tmp/runs/ideal
resume: null
esn0_db: -20.0
zeros: coin
shards_per_device: 2
path_loss: null
power_rule: null
encoder:
  _target_: floa_flower.radio.RotatedSigns
channel:
  _target_: floa_flower.radio.Channel
  fading:
    _target_: floa_flower.radio.Rayleigh
    correlation: 0.0
  path_loss: null
  subcarriers: 1
  estimation_error: 0.0
scheme:
  _target_: floa_flower.schemes.ideal
  encoder:
    _target_: floa_flower.radio.RotatedSigns
dataset:
  _target_: floa_flower.experiment.datasets.digits
partition:
  _target_: floa_flower.experiment.partitions.iid
model:
  _target_: floa_flower.experiment.models.mlp
  hidden:
  - 4
fading:
  _target_: floa_flower.radio.Rayleigh
  correlation: 0.0
