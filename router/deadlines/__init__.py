"""Whether a request can meet its deadline, and so may start."""
