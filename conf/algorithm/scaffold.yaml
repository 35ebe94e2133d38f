_target_: floa_flower.experiment.training.algorithms.Scaffold
_label_: scaffold
