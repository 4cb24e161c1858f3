"""A node's device: its dtype and kernels, its memory, and copies to and from it."""
