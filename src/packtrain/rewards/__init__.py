"""Reward functions: found by name, called as TRL calls them, and checked. Imports no torch."""

from packtrain.rewards.loading import is_code
from packtrain.rewards.scoring import Rewards, Scores

__all__ = ["Rewards", "Scores", "is_code"]
