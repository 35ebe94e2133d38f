_target_: floa_flower.experiment.training.schedules.cosine
rounds: ${rounds}
final: 0.0
