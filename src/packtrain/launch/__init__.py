"""Starts the ranks of a job, joins them, and watches them."""
