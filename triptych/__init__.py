"""The command line, the local launcher and the benchmark."""
