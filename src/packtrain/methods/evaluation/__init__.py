"""Evaluation, which the training loop and `packtrain eval` share."""
