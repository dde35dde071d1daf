"""The options that commands share; a method's own are in its package. Imports no torch.

Flags, TOML files and keyword arguments are all validated once into these models, which are then passed down.
"""
