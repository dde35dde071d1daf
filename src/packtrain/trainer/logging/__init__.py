"""Metrics, events, progress and trackers."""
