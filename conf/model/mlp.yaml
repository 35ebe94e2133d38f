_target_: floa_flower.experiment.models.mlp
