"""Optimizing parameters that live on several workers."""

from gradwire.optim._distributed import DistributedOptimizer

__all__ = ["DistributedOptimizer"]
