"""The Triton kernels of the operations one level up. Imported only where Triton is used.

Triton evaluates a kernel's annotations itself, so those that it cannot follow are quoted.
"""
