"""The way from a sandbox to the gateway, to ports of the host, and out."""
