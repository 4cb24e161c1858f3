"""Starts, watches and restarts processes: those of `triptych up`, and those of a node's further models."""
