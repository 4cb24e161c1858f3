"""vLLM as the engine of language nodes. docs/vllm.md says what is used of it, and why."""
