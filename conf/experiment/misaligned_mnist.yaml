# @package _global_
# Table 1 of the misaligned paper, with its authors' 5 local epochs and momentum.
defaults:
  - override /scheme: sca
  - override /dataset: mnist
  - override /model: cnn

rounds: 50
devices: 40
devices_per_round: 4
esn0_db: -20.0
shards_per_device: 5
training:
  learning_rate: 0.01
  epochs: 5
  batch_size: 128
  momentum: 0.5
conventions:
  divide_by: all
  keep_limit: false
  free_side_information: true
  block_symbols: 14
