_target_: floa_flower.experiment.data.partitions.dirichlet
alpha: 0.5
min_samples: 1 # for each device
