"""The built-in passes. Importing this package registers them."""

from .fold_conv import FoldConv

__all__ = ["FoldConv"]
