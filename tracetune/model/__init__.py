"""Loading a model, finding its parts, and mapping text to its tokens."""
