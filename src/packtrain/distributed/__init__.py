"""FSDP2, tensor and pipeline parallelism, applied from outside the model."""
