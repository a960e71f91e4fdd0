import jax.numpy as jnp
import numpy as np
import tensorflow as tf

from graphlax.testing import NUMBERS, REALS, Case, integers, normal, op, table

raw = tf.raw_ops
DIRECT = ["direct"]
A, B = 3 * normal(2, 3, seed=2), 3 * normal(3, 4)


def make_complex_normal_array(*shape):
    return (normal(*shape) + 1j * normal(*shape, seed=1)).astype(np.complex64)


test_matmul = table(
    {
        "plain": op("MatMul", a=A, b=B, dtypes=NUMBERS),
        "transposed": op("MatMul", a=A.T, b=B.T, transpose_a=True, transpose_b=True),
        "transposes-do-not-conjugate": op(
            "MatMul",
            a=make_complex_normal_array(3, 2),
            b=make_complex_normal_array(3, 4),
            transpose_a=True,
            modes=DIRECT,
        ),
        "empty-inner-dimension": op("MatMul", a=normal(2, 0), b=normal(0, 3), modes=DIRECT),
        "inner-dimension-does-not-broadcast": op("MatMul", a=normal(2, 1), b=B, raises="size-inc"),
        "not-matrices": op("MatMul", a=normal(3), b=B, raises="a matrix"),
        "sparse-hint": op("SparseMatMul", a=A.astype(jnp.bfloat16), b=B, a_is_sparse=True),
        "batch": op("BatchMatMul", x=normal(2, 2, 3), y=normal(2, 4, 3), adj_y=True),
        "batch-v1-does-not-broadcast": op("BatchMatMul", x=A[None], y=B, raises="same batch"),
        "batch-broadcasts": op(
            "BatchMatMulV2", x=3 * normal(2, 1, 3, 2, 3), y=3 * normal(4, 3, 3, 1), dtypes=NUMBERS
        ),
        "batch-by-matrix": op("BatchMatMulV2", x=normal(5, 2, 3), y=B, modes=DIRECT),
        "matrix-by-batch": op("BatchMatMulV2", x=A, y=normal(5, 3, 2), modes=DIRECT),
        "empty-batch": op("BatchMatMulV2", x=A[None], y=normal(0, 3, 2), modes=DIRECT),
        "adjoints": op(
            "BatchMatMulV2",
            x=make_complex_normal_array(2, 3, 2),
            y=make_complex_normal_array(4, 3),
            adj_x=True,
            adj_y=True,
            modes=DIRECT,
        ),
        "batches-differ": op("BatchMatMulV2", x=normal(2, 2, 3), y=normal(3, 3, 1), raises=True),
        "wider-result": op(
            "BatchMatMulV3",
            x=integers(-100, 100, 2, 2, 3).astype(np.int8),
            y=integers(0, 250, 3, 2).astype(np.uint8),
            Tout=tf.int32,
        ),
        "cross": op("Cross", a=A, b=3 * normal(2, 3, seed=1), dtypes=REALS),
        "cross-of-pairs": op("Cross", a=A.T, b=A.T, raises="3-element"),
    }
)


def make_einsum_case(equation, *shapes, modes=DIRECT, **options):
    inputs = [3 * normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    return op("Einsum", inputs=inputs, equation=equation, modes=modes, **options)


ALL_MODES = ["direct", "vmap", "grad", "export"]

test_einsum = table(
    {
        "attention": make_einsum_case(
            "aecd,abcd->acbe", (2, 3, 2, 4), (2, 5, 2, 4), modes=ALL_MODES, dtypes=NUMBERS
        ),
        "outer": make_einsum_case("i,j->ji", (2,), (3,)),
        "scalar-operand": make_einsum_case(",ij->j", (), (2, 3)),
        "label-in-one-operand": make_einsum_case("ijx,jky->ki", (2, 3, 2), (3, 4, 2)),
        "transpose": make_einsum_case("i...j->j...i", (2, 3, 4, 5)),
        "trace": make_einsum_case("iji->", (3, 2, 3)),
        "diagonals": make_einsum_case("iiji,jj->ij", (3, 3, 2, 3), (2, 2), modes=ALL_MODES),
        "onto-a-diagonal": make_einsum_case("ij->jij", (2, 3), modes=ALL_MODES),
        "ellipses-broadcast": make_einsum_case("i...j,...jk->k...i", (2, 3, 1, 4), (5, 4, 2)),
        "empty": make_einsum_case("ij,jk->ik", (2, 0), (0, 3)),
        "labels-do-not-broadcast": make_einsum_case("ab,ab->a", (1, 2), (3, 2), raises=True),
        "output-ellipsis-missing": make_einsum_case("...b->b", (1, 2), raises="no ellipsis"),
        "wrong-rank": make_einsum_case("ab->a", (2,), raises="does not match the rank"),
        "diagonal-sizes-differ": make_einsum_case("aa->a", (2, 3), raises="differ in size"),
    }
)

INDICES, VALUES = np.int64([[2, 1], [0, 0], [2, 1], [1, 1]]), 3 * normal(4)
SPARSE = {"a_values": VALUES, "a_indices": INDICES, "a_shape": [3, 2]}

test_sparse = table(
    {
        "matmul": op("SparseTensorDenseMatMul", **SPARSE, b=A, dtypes=NUMBERS),
        "matmul-adjoints": op(
            "SparseTensorDenseMatMul",
            **{**SPARSE, "a_values": make_complex_normal_array(4)},
            b=make_complex_normal_array(2, 3),
            adjoint_a=True,
            adjoint_b=True,
            modes=DIRECT,
        ),
        "matmul-sizes-differ": op("SparseTensorDenseMatMul", **SPARSE, b=B, raises="inner dim"),
        "matmul-index-out-of-range": op(
            "SparseTensorDenseMatMul", **{**SPARSE, "a_shape": [2, 2]}, b=A, raises="not in"
        ),
        "add": Case(
            lambda values, b: raw.SparseTensorDenseAdd(
                a_indices=INDICES, a_values=values, a_shape=np.int64([3, 2]), b=b
            ),
            VALUES,
            A.T,
            dtypes=NUMBERS,
        ),
        "add-shapes-differ": op(
            "SparseTensorDenseAdd", **{**SPARSE, "a_shape": np.int64([3, 2])}, b=B, raises="differ"
        ),
    }
)
