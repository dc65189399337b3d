"""A factorisation or a solve as the kernels see it: a batch of strided matrices."""

from dataclasses import dataclass, replace

from jax_nuvec.gemm.matrix import Matrix

# Of a row of a diagonal block. One thread block holds two such blocks in shared memory.
BLOCK_BYTES = 512
# Of the multiply-adds of a product of the result and a whole square.
CHOLESKY_SHARE, SOLVE_SHARE = 1 / 6, 1 / 2


def conjugate_of(matrix: Matrix) -> Matrix:
    return replace(matrix, conjugated=matrix.is_complex and not matrix.conjugated)


@dataclass(frozen=True)
class System:
    """`result @ triangle.T == given`, so each row is a right-hand side.

    The buffers are the operands', the result's, and then the workspace.
    """

    matrices: int
    given: Matrix
    triangle: Matrix
    result: Matrix
    is_lower: bool = True
    has_unit_diagonal: bool = False
    is_in_place: bool = False
    """Whether the result takes the memory of `given`, which is then laid out alike."""

    @classmethod
    def of_cholesky(cls, matrices: int, given: Matrix, factor: Matrix) -> "System":
        return cls(matrices, given, conjugate_of(factor), factor)

    @property
    def is_cholesky(self) -> bool:
        """The triangle is then the result's conjugate, and only lower triangles count."""
        return self.triangle.buffer == self.result.buffer

    @property
    def order(self) -> int:
        return self.triangle.rows

    @property
    def block_order(self) -> int:
        return BLOCK_BYTES // self.result.item_bytes

    @property
    def flops(self) -> float:
        share = CHOLESKY_SHARE if self.is_cholesky else SOLVE_SHARE
        terms = share * self.matrices * self.result.rows * self.order**2
        return terms * (8 if self.result.is_complex else 2)

    @property
    def workspace_buffer(self) -> int:
        return self.result.buffer + 1

    def rows_from(self, column: int) -> range:
        """Those that have unknowns in this column or later ones."""
        return range(column if self.is_cholesky else 0, self.result.rows)

    def lies_in_result(self, matrix: Matrix) -> bool:
        is_given = matrix.buffer == self.given.buffer
        return matrix.buffer == self.result.buffer or (is_given and self.is_in_place)
