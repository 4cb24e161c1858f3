"""The HTTP surface. It translates to and from the one internal request."""
