"""Reward models: a scalar head that is trained on preference pairs."""
