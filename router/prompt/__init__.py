"""From a request to token ids and pieces, for each kind of model."""
