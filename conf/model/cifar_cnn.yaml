_target_: floa_flower.experiment.training.models.cifar_cnn
