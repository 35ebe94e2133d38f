_target_: floa_flower.experiment.data.datasets.cifar10
root: null # FLOA_DATA_DIR, or else ~/.cache/floa
