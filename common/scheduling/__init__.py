"""Priorities, fair shares, block accounting and step times, for routers and nodes. Nothing here does I/O."""
