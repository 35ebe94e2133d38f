"""The console scripts, which parse arguments and call the Python API."""
