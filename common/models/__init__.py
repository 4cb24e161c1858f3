"""Checkpoints, and one adapter for each model family."""
