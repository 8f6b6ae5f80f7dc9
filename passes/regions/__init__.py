"""Regions: many operators split once and merged once."""

from .split import SplitRegions

__all__ = ["SplitRegions"]
