"""The router: HTTP APIs, media intake, placement and the life of each request."""
