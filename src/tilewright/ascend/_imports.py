"""An import hook that gives our modules the vendor's names."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from tilewright.ascend import _callers, _demand
from tilewright.ascend._unsupported import UnsupportedName

VENDOR_PACKAGES = (*_demand.KERNEL_PACKAGES, *_demand.DEVICE_PACKAGES)
PREFIX = "tilewright.ascend."


class VendorNames(MetaPathFinder, Loader):
    """Makes `pypto.x` the very module `tilewright.ascend.pypto.x`, and so on."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        public = name.removeprefix(PREFIX)
        if public.partition(".")[0] not in VENDOR_PACKAGES:
            return None
        if name != public:
            # `from asc import x` looks for a submodule last, and would report only that.
            if PathFinder.find_spec(name, path) is None:
                _explain_absence(name)
            return None
        if name in _demand.DEVICE_PACKAGES and not _demand.may_find(name):
            if _callers.is_looking_up():
                return None
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        ours = importlib.util.find_spec(PREFIX + name)
        if ours is None:
            raise ModuleNotFoundError(f"No module named {name!r} in Tilewright", name=name)
        spec = ModuleSpec(name, self, origin=ours.origin)
        spec.submodule_search_locations = ours.submodule_search_locations
        return spec

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name in _demand.KERNEL_PACKAGES:
            _demand.note_kernel_import()
        if name == "pypto":
            importlib.import_module("torch")
        sys.modules[name] = importlib.import_module(PREFIX + name)
        # Importing these later would rebind their names in the package, where one may mean a class.
        for loaded in list(sys.modules):
            if loaded.startswith(f"{PREFIX}{name}."):
                sys.modules.setdefault(loaded.removeprefix(PREFIX), sys.modules[loaded])


def _explain_absence(name: str) -> None:
    package, _, leaf = name.rpartition(".")
    try:
        getattr(sys.modules[package], leaf)
    except UnsupportedName as error:
        raise ModuleNotFoundError(str(error)) from None
    except AttributeError:
        pass
