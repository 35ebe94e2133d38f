_target_: floa_flower.experiment.training.algorithms.ClientAlgorithm
_label_: local_sgd
