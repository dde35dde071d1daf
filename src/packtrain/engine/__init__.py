"""A policy that scores examples, and the engine that trains it."""
