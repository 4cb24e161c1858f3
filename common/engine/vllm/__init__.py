"""vLLM as the engine of prefill and decode nodes. docs/vllm.md says what is used of it, and why."""
