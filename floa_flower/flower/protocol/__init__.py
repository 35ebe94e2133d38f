"""What the server and the devices exchange. docs/formats.md specifies it."""
