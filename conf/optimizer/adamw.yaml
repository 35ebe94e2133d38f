# @package _global_
optimizer:
  _target_: torch.optim.AdamW
training:
  learning_rate: 0.001
  weight_decay: 0.01
