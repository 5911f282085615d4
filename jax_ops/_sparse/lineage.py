"""Notices where `eqx.tree_at` or the like has replaced only some of a matrix's arrays.

JAX rebuilds a pytree from its leaves with no check, and checking values there would cost every
jitted call. But leaves that belong together are all the same objects as before, or all new.
"""

from operator import is_not
from typing import Any
from weakref import ref

# By the identity of a living array: that array, and those that it was first seen with.
_PARTNERS: dict[int, tuple[ref[Any], list[ref[Any]]]] = {}


def has_new_partners(array: Any, *partners: Any) -> bool:
    key = id(array)
    if (known := _PARTNERS.get(key)) and known[0]() is array:
        first = [partner() for partner in known[1]]
        return len(first) != len(partners) or any(map(is_not, first, partners))
    # Bound here, since the module's names may be gone when the last arrays are.
    forget = _PARTNERS.pop
    _PARTNERS[key] = ref(array, lambda _: forget(key, None)), list(map(ref, partners))
    return False
