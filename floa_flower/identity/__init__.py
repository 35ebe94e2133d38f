"""The identity of Python objects: their values, and the user's code that they run."""
