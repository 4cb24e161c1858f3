"""Tool calls, in the tagged JSON of Qwen's templates: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

OPEN, CLOSE = "<tool_call>", "</tool_call>"
