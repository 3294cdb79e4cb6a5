"""Accuracy, its intervals, and paired comparisons."""
