"""Inference and training across ranks, for a program that has a torch process group."""

__all__: list[str] = []
