"""Audit and reduce image-to-report linkage in vision-language models.

This module is the public API, and all that a plugin imports. `__init__.pyi` lists the names; each
loads on first use, so that `vlmharden --help` does not wait for torch.
"""

import lazy_loader

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
