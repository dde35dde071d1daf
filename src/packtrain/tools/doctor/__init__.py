"""The state of the machine, for `packtrain doctor`."""
