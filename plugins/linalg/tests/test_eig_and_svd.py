import numpy as np
import tensorflow as tf

from graphlax.testing import COMPLEX, Case, assert_same, normal, op, table

DIRECT, NON_GRAD_MODES, EXTRA_DTYPES = (
    ["direct"],
    ["direct", "vmap", "export"],
    (np.float64, *COMPLEX),
)
SQUARE = normal(2, 4, 4)
HAS_NAN = np.float32([[1, 2], [np.nan, 1]])


def align_phase(vectors, reference):
    """Return `vectors` with each column rotated to the phase of that column of `reference`."""
    overlap = np.sum(vectors.conj() * reference, axis=-2, keepdims=True)
    return vectors * (overlap / np.abs(overlap))


def assert_same_vectors_up_to_phase(actual, expected):
    values, *vectors = actual
    assert_same([values, *map(align_phase, vectors, expected[1:])], expected)


def assert_same_svd(actual, expected):
    """Compare up to phase, and check that the phases of `u` and `v` are consistent."""
    assert_same_vectors_up_to_phase(actual, expected)
    products = [u * s[..., None, :] @ v.conj().mT for s, u, v in (actual, expected)]
    assert_same(*products)


def assert_same_unordered_eigenpairs(actual, expected):
    def sort_eigenpairs(values, vectors):
        order = np.argsort(values.real.round(3) + 1j * values.imag)
        return np.take_along_axis(values, order, -1), np.take_along_axis(
            vectors, order[..., None, :], -1
        )

    assert_same_vectors_up_to_phase(sort_eigenpairs(*actual), sort_eigenpairs(*expected))


def assert_same_values(actual, expected):
    """Compare the values and all shapes. Omitted vectors are uninitialized scalars."""
    assert_same(np.sort(actual[0]), np.sort(expected[0]))
    assert [x.shape for x in actual] == [x.shape for x in expected]


def compute_squared_eigenvectors(a):
    values, vectors = tf.raw_ops.SelfAdjointEigV2(input=a)
    return values, vectors * vectors


def compute_polar_factor(a):
    s, u, v = tf.raw_ops.Svd(input=a)
    return s, u @ tf.linalg.adjoint(v)


def compute_squared_singular_vectors(a):
    s, u, v = tf.raw_ops.Svd(input=a, full_matrices=True)
    return s, u * u, v * v


CASES = {
    "eigh-reads-lower-triangle": op(
        "SelfAdjointEigV2",
        input=SQUARE,
        dtypes=EXTRA_DTYPES,
        modes=NON_GRAD_MODES,
        compare=assert_same_vectors_up_to_phase,
    ),
    "eigh-values-only": op(
        "SelfAdjointEigV2", input=SQUARE, compute_v=False, modes=DIRECT, compare=assert_same_values
    ),
    "eigh-gradient": Case(compute_squared_eigenvectors, SQUARE, modes=["grad"], tolerance=1e-4),
    "eigh-gradient-at-equal-values": Case(compute_squared_eigenvectors, np.eye(3), modes=["grad"]),
    "eigh-empty": op("SelfAdjointEigV2", input=normal(0, 0), modes=DIRECT),
    "eigh-nan": op("SelfAdjointEigV2", input=HAS_NAN, raises="eigendecomposition, got a NaN"),
    "eig-real": op(
        "Eig",
        input=SQUARE,
        Tout=tf.complex64,
        modes=NON_GRAD_MODES[:2],
        compare=assert_same_unordered_eigenpairs,
    ),
    "eig-complex": op(
        "Eig",
        input=np.complex128(SQUARE + 1j * SQUARE[::-1]),
        Tout=tf.complex128,
        modes=DIRECT,
        compare=assert_same_unordered_eigenpairs,
    ),
    "eig-values-only": op(
        "Eig",
        input=np.tril(SQUARE),
        Tout=tf.complex64,
        compute_v=False,
        modes=DIRECT,
        compare=assert_same_values,
    ),
    "eig-empty": op("Eig", input=normal(0, 0), Tout=tf.complex64, modes=DIRECT),
    "eig-nan": op("Eig", input=HAS_NAN, Tout=tf.complex64, raises="eigendecomposition, got a NaN"),
    "svd-tall": op(
        "Svd",
        input=normal(2, 5, 3),
        dtypes=EXTRA_DTYPES,
        modes=NON_GRAD_MODES,
        compare=assert_same_svd,
    ),
    "svd-full": op(
        "Svd",
        input=normal(3, 4),
        full_matrices=True,
        modes=DIRECT,
        compare=assert_same_vectors_up_to_phase,
    ),
    "svd-values-only": op(
        "Svd", input=SQUARE, compute_uv=False, modes=DIRECT, compare=assert_same_values
    ),
    "svd-gradient": Case(compute_polar_factor, normal(4, 3), modes=["grad"], tolerance=1e-4),
    "svd-gradient-of-a-full-basis": Case(
        compute_squared_singular_vectors, normal(2, 3, 4), modes=["grad"], tolerance=1e-4
    ),
    "svd-gradient-at-equal-values": Case(
        compute_squared_singular_vectors, np.eye(3), modes=["grad"]
    ),
    "svd-gradient-of-complex-vectors": Case(
        lambda *parts: tf.math.imag(compute_polar_factor(tf.complex(*parts))[1]),
        *normal(2, 3, 2),
        modes=["grad"],
        tolerance=1e-4,
    ),
    "svd-infinite-is-nan": op("Svd", input=np.float32([[np.inf, 1], [1, 1]]), modes=DIRECT),
    "svd-empty": op("Svd", input=normal(2, 0), full_matrices=True, modes=DIRECT),
}
test_matches_tensorflow = table(CASES)
