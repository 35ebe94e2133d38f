# @package _global_
# A run of a few seconds on MNIST, for studies of many runs: a 784-64-10 network, and five local steps.
defaults:
  - override /dataset: mnist
  - override /scheme: baa

rounds: 50
devices: 20
evaluate_every: 5
model:
  hidden: [64]
training:
  steps: 5
