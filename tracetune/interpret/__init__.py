"""Finding where a model recalls a fact."""
