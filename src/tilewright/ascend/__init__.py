"""Runs programs written for Huawei's Ascend cards, with no card. Importing this changes nothing."""

from tilewright.ascend._install import install

__all__ = ["install"]
