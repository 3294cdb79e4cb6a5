"""Commands that steer a model."""
