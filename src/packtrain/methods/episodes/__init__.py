"""Episodes, in which a model takes turns with tools or an environment. A completion is an episode of one turn."""
