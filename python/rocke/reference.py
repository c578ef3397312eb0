"""What each op should give, in NumPy's float64, and how far from that rounding may take it.

These are the public functions of the modules in rocke.catalogue.
"""

from typing import TYPE_CHECKING, Any

from rocke._lazy import functions_of as _functions_of
from rocke.catalogue import families as _families

for _module in _families().values():
    globals().update(_functions_of(_module))
del globals()["selftest_problems"]

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
