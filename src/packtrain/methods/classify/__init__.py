"""Classifiers and regressors, from labelled texts."""
