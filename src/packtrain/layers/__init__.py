"""The parts that a model is built from: sublayers, norms, linear layers and heads, and the tape that they record on."""
