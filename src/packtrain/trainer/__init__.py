"""The training loop, its state, prefetching and recovery from running out of memory."""
