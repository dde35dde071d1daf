"""Reinforcement learning: rollouts, then advantages, then the loss."""
