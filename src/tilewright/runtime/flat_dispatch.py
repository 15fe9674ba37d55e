"""Dispatch for a front end that binds and flattens a call's arguments itself."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from tilewright.runtime.origin import Origin
from tilewright.runtime.signature import Stage, role_of
from tilewright.runtime.variant_cache import VariantCache


class FlatDispatcher:
    """No size is static unless `stage` specialises it."""

    def __init__(self, origin: Origin, stage: Stage) -> None:
        self.origin, self.stage = origin, stage
        self._variant_caches: dict[Hashable, VariantCache] = {}

    def variant_cache(self, names: Sequence[str], leaves: Sequence[Any]) -> VariantCache:
        key = (*names, *map(type, leaves))
        if found := self._variant_caches.get(key):
            return found
        roles = [role_of(leaf, is_const=False) for leaf in leaves]
        made = VariantCache(self.origin, self.stage, names, roles, leaves, tuple, any_width=True)
        return self._variant_caches.setdefault(key, made)
