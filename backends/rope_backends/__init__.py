"""Our own RoPE kernels, adapters for other projects' kernels, and planted faults.

docs/patch.md describes these names.
"""

import lazy_loader

# The stub beside this file lists them. Each is imported on first use, so that the package needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
