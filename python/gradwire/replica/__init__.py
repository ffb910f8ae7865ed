"""Data-parallel training that goes on whoever dies."""

from gradwire.replica._replica import Replica

__all__ = ["Replica"]
