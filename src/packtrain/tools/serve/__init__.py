"""`packtrain serve`: OpenAI's API on the sampler's one running batch."""
