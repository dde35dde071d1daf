"""Reward functions: found by name, called as TRL calls them, and checked. Imports no torch."""
