"""Tools on their way into a prompt, and calls on their way out of an answer."""
