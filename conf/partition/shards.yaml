_target_: floa_flower.experiment.data.partitions.shards
shards_per_device: ${shards_per_device}
