"""The decode duty: takes KV from prefill and generates tokens in a continuous batch."""
