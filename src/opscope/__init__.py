"""Record the output of every operator of a neural network, and identify the operator that caused a numerical fault."""

import lazy_loader as _lazy_loader

from opscope.layer_callback_wiring import install_cross_layer_callbacks as _install_callbacks
from opscope.version import __version__ as __version__

# `__init__.pyi` lists the exports. Each is imported on first access, so that `import opscope` is fast.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)

_install_callbacks()
