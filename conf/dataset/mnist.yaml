_target_: floa_flower.experiment.data.datasets.mnist
root: null # FLOA_DATA_DIR, or else ~/.cache/floa
