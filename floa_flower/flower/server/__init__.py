"""The server's side of a round under Flower: from replies to the arguments of `run_round`."""
