"""Run folders, W&B, figures and pages."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["cycle_figures", "figures"])
