"""Operators on plain arrays."""

from ragbag.kernels.bags import embedding_bag
from ragbag.kernels.cost import estimate_cost
from ragbag.kernels.gathering import gather
from ragbag.kernels.group_index import group_index_add, group_index_select

__all__ = ["embedding_bag", "estimate_cost", "gather", "group_index_add", "group_index_select"]
