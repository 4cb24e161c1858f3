"""What a router measures: its metrics, and each request's record and trace."""
