"""Times every interface against a plain baseline: python -m benchmarks."""
