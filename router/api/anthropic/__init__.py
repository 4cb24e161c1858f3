"""Anthropic's Messages API, without its server tools."""
