"""A node's server: its port, status and metrics, and the loop that steps it."""
