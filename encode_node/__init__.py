"""The encode role: runs the tower, and caches embeddings by content."""
