"""Masks, the adapters that tune them, and the training loop."""
