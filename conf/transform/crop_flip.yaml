_target_: floa_flower.experiment.training.transforms.crop_and_flip
padding: 4
flip: true
