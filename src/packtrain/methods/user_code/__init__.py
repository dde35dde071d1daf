"""Loads and runs what the user has written: rewards, tools and environments. Imports no torch."""
