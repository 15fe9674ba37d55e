"""`asc.lib.runtime.support`."""

import enum

from tilewright.ascend.asc._errors import refuse_others


class DeviceModuleType(enum.IntEnum):
    RT_MODULE_TYPE_AICORE = 4
    RT_MODULE_TYPE_VECTOR_CORE = 7


class DeviceInfoType(enum.IntEnum):
    INFO_TYPE_CORE_NUM = 3


__getattr__ = refuse_others("asc.lib.runtime.support")
