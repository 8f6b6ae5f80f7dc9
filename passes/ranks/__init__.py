"""From one graph whose nodes are placed on ranks, to a graph for each rank."""

from .shard import ShardRanks

__all__ = ["ShardRanks"]
