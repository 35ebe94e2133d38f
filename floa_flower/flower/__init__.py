"""The plugin: strategy, client, mod and wire format, for both Flower APIs."""
