"""Starts, watches and restarts processes: those of `triptych up`, and a node's child for each further model."""
