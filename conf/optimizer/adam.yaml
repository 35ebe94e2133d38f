# @package _global_
optimizer:
  _target_: torch.optim.Adam
training:
  learning_rate: 0.001
