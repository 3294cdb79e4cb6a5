"""Commands that analyse and evaluate a model."""
