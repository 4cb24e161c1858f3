"""From chat messages and media URLs to token ids and pieces."""
