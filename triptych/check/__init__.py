"""`triptych check`: a running cluster's tokens against those of `transformers`."""
