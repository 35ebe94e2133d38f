"""Data sets, and their partitioning among devices."""
