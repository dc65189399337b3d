"""What each device does with its shard of a quantised weight."""

from collections.abc import Sequence

from jax_nuvec.gemm.packing import BLOCK_DEPTH
from jax_nuvec.ops.base.lowering import Lowering
from jax_nuvec.ops.dequantize.reference import Dequantization
from jax_nuvec.ops.sharding.shards import ShardedLikeFirst, StoredLabels


def pieces_of(shape: Sequence[int], padding: tuple[int, int]) -> list[int]:
    """How many parts each axis of [..., N, K] can have at most.

    A padded axis stays whole, since equal shards of its codes are not equal shards of its values.
    """
    (*leading, n, k), (of_k, of_n) = shape, padding
    return [*leading, 1 if of_n else n, 1 if of_k else k // BLOCK_DEPTH]


def labels_of_codes(labels: StoredLabels, pieces: Sequence[int]) -> StoredLabels:
    """And of the scales and zero points, given those of [..., N, K]."""
    *leading, n, k = (x if count > 1 else None for x, count in zip(labels, pieces, strict=True))
    return *leading, k, n


def notes_on_padding(padding: tuple[int, int]) -> list[str]:
    padded = (name for name, size in zip("KN", padding, strict=True) if size)
    return [f"the weight's {x} is padded, so every device takes all of its codes" for x in padded]


class ShardedDequantization(ShardedLikeFirst):
    def __init__(self, lowering: Lowering[Dequantization]) -> None:
        super().__init__(lowering)
        pieces = pieces_of(self.avals[-1].shape, self.how.padding)
        self.pieces, labels = dict(enumerate(pieces)), tuple(range(len(pieces)))
        of_result = tuple(x if pieces[x] > 1 else None for x in labels)
        self.stored = [*[labels_of_codes(labels, pieces)] * len(lowering.operands), of_result]
