"""The embedded `torch` engine: one dense decoder over paged KV, for prefill and decode nodes."""
