"""A Hugging Face model's files. A result copies its base's, and patches only what training changed."""
