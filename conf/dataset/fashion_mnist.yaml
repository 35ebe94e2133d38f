_target_: floa_flower.experiment.data.datasets.fashion_mnist
root: null # FLOA_DATA_DIR, or else ~/.cache/floa
