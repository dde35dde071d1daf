"""What a job needs of a GPU, what the GPU has, and what held it when it ran out."""
