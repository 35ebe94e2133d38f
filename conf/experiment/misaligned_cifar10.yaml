# @package _global_
# Section V-C of the misaligned paper.
defaults:
  - override /scheme: sca
  - override /dataset: cifar10
  - override /model: cifar_cnn

rounds: 50
devices: 40
devices_per_round: 4
esn0_db: -8.0
shards_per_device: 10
training:
  learning_rate: 0.05
  epochs: 5
  batch_size: 128
  momentum: 0.5
conventions:
  divide_by: all
  keep_limit: false
  free_side_information: true
  block_symbols: 14
