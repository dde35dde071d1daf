"""Supervised fine-tuning, which on plain text is continued pretraining."""
