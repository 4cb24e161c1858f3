"""The rendezvous that carries embeddings and KV from one node to others. See docs/internals/protocol.md."""
