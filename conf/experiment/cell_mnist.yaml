# @package _global_
# The leaderboard's task: the MOAA paper's devices and model in an urban cell, with every cost and limit counted.
defaults:
  - override /dataset: mnist
  - override /partition: shards
  - override /model: mlp
  - override /link: cell

rounds: 200
devices: 100
training:
  learning_rate: 0.3
  batch_size: null
