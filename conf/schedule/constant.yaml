_target_: floa_flower.experiment.training.schedules.constant
