"""Sharding by buckets or by FSDP2, and tensor and pipeline parallelism, applied from outside the model."""
