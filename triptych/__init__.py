"""The command line, the local launcher, the client and the benchmark."""
