"""Each operation with its reference implementation in plain torch, also the CPU path. Kernels are in `triton/`."""
