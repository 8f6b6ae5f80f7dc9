"""Inference and training across ranks, for a program that has a torch process group."""

from .gradients import shard_gradients
from .inference import Shard, ShardedModule, shard_inference
from .optimizer import ShardedOptimizer
from .owners import assign_owners

__all__ = [
    "Shard",
    "ShardedModule",
    "ShardedOptimizer",
    "assign_owners",
    "shard_gradients",
    "shard_inference",
]
