"""Which nodes an attempt uses."""
