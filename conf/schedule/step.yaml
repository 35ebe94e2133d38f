_target_: floa_flower.experiment.training.schedules.step
every: 30
factor: 0.5
