"""The coherent uplink on which all devices' symbols arrive simultaneously, and its three roles."""
