"""Gathers the facts of a report from graphs and outputs, and writes it as a page or as JSON."""

from .writing import save_report

__all__ = ["save_report"]
