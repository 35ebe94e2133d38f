_target_: floa_flower.experiment.data.datasets.diabetes
