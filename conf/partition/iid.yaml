_target_: floa_flower.experiment.partitions.iid
