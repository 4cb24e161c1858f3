"""Which models a router serves, and how they come and go."""
