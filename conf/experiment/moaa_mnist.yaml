# @package _global_
# Section V of the MOAA paper: one full-batch gradient from each of 100 devices.
defaults:
  - override /dataset: mnist
  - override /partition: shards
  - override /model: mlp

rounds: 300
devices: 100
zeros: positive
training:
  learning_rate: 0.5
  batch_size: null
conventions:
  divide_by: all
  keep_limit: false
  free_side_information: true
  block_symbols: 14
