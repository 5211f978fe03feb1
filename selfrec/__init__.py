"""Does this model, inside, tell its own outputs from another's?

`__init__.pyi` lists the public API. Names load on first use, so that `selfrec --help` is quick.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
