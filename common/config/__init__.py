"""What the operator gives: settings, the registry, a model's files, and the machine's limits."""
