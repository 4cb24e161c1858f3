"""The real routers and nodes in one thread, on a simulated clock and network, with a checksum for a model."""
