"""A trainer's weights, used in place by other processes. `sharing.py` is its side, and `attached.py` a reader's."""
