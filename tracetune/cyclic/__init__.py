"""Where a model computes "three months after May", and how."""
