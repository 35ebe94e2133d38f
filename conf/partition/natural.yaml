_target_: floa_flower.experiment.data.partitions.natural
