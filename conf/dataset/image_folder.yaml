_target_: floa_flower.experiment.data.datasets.image_folder
root: ???
size: 32
channels: 3
mean: 0.5
std: 0.25
