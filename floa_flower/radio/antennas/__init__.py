"""Multi-antenna receivers, implemented as power rules for the aligned uplink."""
