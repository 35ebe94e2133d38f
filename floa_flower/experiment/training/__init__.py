"""Models, local training and scores."""
