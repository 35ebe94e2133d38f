"""Tables and figures from result directories."""
