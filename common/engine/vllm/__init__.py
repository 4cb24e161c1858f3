"""vLLM as the engine of language nodes. docs/internals/vllm.md says what is used of it, and why."""
