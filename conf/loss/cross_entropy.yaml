_target_: floa_flower.experiment.training.losses.CrossEntropy
