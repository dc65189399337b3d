"""What each device does with its shard of a factorisation or a solve."""

from typing import Any

from jax_nuvec.ops.base.lowering import Lowering
from jax_nuvec.ops.linalg.reference import Solve
from jax_nuvec.ops.sharding.shards import ShardedLikeFirst


class ShardedSystems(ShardedLikeFirst):
    """The batch and the right-hand sides are divided. Each device has its triangles whole."""

    def __init__(self, lowering: Lowering[Any]) -> None:
        super().__init__(lowering)
        *batch, sides = range(self.avals[0].ndim - 1)
        square = *batch, None, None
        self.stored = [square, square]
        if isinstance(self.how, Solve):
            of_b = (*batch, None, sides) if self.how.left_side else (*batch, sides, None)
            self.stored = [of_b, square, of_b]
