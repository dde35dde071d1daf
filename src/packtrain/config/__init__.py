"""Every option, once. Flags, TOML files and keyword arguments all become these models. Imports no torch."""
