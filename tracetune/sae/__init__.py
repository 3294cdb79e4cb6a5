"""Sparse autoencoders: loading, training, and reading their features."""
