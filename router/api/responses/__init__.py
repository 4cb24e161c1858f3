"""OpenAI's Responses API, without its stored state and built-in tools."""
