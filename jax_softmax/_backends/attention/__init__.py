"""Attention on CUDA: what a call is, how it is cut into blocks, and its custom calls."""
