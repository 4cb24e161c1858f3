"""The rendezvous that carries embeddings and KV from one node to others. See docs/architecture.md."""
