"""The embedded `torch` engine: one dense transformer over paged KV."""
