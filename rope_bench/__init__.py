"""Conformance harness and benchmark for rotary position embedding kernels.

docs/api.md describes these names. Every module and name with a leading underscore is private.
"""

import lazy_loader

# The stub beside this file lists them. Each is imported on first use, so that `--help` and a decorated
# kernel's module pay for neither torch nor pandas.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
