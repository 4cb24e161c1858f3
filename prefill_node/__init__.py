"""The prefill duty: turns a prompt and its embeddings into KV and the first token."""
