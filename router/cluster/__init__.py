"""The nodes that a router reaches, and the models that they serve."""
