"""Which stages each device serves, and how many devices the traffic needs."""
