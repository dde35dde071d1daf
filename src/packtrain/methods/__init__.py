"""The training methods. Each is a package with its options, data and loss, and has an entry in `registry.py`."""
