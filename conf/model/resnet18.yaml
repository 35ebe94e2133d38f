_target_: floa_flower.experiment.training.models.resnet18
groups: null # a number selects GroupNorm with that many groups, instead of BatchNorm
