"""The configs that ship with tracetune."""
