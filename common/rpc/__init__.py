"""The control protocol between routers and nodes, and the sockets that carry it."""
