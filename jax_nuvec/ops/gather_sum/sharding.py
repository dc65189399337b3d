"""What each device does with its shard of a gather-sum."""

from jax_nuvec.ops.sharding.shards import ShardedLikeFirst

_COLUMNS = 0


class ShardedGatherSum(ShardedLikeFirst):
    """An index may name any row, so only the columns are divided."""

    stored = (None, _COLUMNS), (None, None), (None, None), (None, _COLUMNS)
