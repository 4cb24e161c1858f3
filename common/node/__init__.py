"""What every node has: the control protocol, its sockets, settings and the server loop."""
