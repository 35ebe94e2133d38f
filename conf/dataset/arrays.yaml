_target_: floa_flower.experiment.data.datasets.arrays
path: ???
