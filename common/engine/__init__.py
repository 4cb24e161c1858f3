"""What runs a language model for a node. `interface.py` is all that a node sees of it."""
