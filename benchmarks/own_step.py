"""Times packtrain's optimizer steps for compare.py."""

from plan import EQUAL, own_options
from setting import WORKLOAD, serve

from packtrain.tools.bench.step import bench_step

if __name__ == "__main__":
    serve(lambda row: bench_step(WORKLOAD, equal=row["group"] == EQUAL, **own_options(row["name"])))
