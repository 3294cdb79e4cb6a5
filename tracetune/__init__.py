"""Find the heads and the MLP that recall a fact, tune only those, and see what changed."""

import lazy_loader

# The names are listed in __init__.pyi and load on first use, so `--help` never imports torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
