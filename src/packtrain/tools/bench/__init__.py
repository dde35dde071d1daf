"""Times packtrain on synthetic workloads. `benchmarks/` runs other libraries on the same ones."""
