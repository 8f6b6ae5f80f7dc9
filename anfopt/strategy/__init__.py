"""Strategies: the model, and its YAML."""
