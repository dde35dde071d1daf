"""The `eval` command: a training run's evaluation, for any models."""
