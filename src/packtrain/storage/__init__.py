"""Atomic files, safetensors, checksums, and the one way to write a folder.

The rule for folders: a reader checks what it reads, and a writer replaces only what packtrain wrote.
"""
