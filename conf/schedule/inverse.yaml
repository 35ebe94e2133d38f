_target_: floa_flower.experiment.training.schedules.inverse
half_life: 30
