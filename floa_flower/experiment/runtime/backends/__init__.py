"""The two ways to train the devices of a round: through Flower messages, or in cohorts with no messages."""
