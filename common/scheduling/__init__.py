"""Priorities, fair shares and measured pace, as the router and all three roles use them. Nothing here does I/O."""
