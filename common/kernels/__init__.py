"""Native CPU kernels. Each has a plain torch twin that runs everywhere else."""
