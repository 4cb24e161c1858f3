"""What routers and nodes share for metrics and logs."""
