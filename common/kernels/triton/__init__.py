"""The kernels for a GPU. With TRITON_INTERPRET=1 they run on a CPU."""
