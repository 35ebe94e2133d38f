"""A reconfigurable intelligent surface: its channel, its joint design, and the power rule that applies them."""
