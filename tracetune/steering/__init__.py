"""Adding a direction to the residual stream, and sweeping over how."""
