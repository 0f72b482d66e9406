"""opcase tells a kernel's author whether the kernel is right.

__init__.pyi lists the whole public API; every submodule is private. The names load on first use,
so that the command line starts without NumPy.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
