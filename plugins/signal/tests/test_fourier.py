import numpy as np
import tensorflow as tf

from graphlax.testing import COMPLEX, Case, normal, op, table

DIRECT = ["direct"]
REAL_SIGNAL = normal(2, 4, 5, 6)
COMPLEX_SIGNAL = REAL_SIGNAL + 1j * normal(2, 4, 5, 6, seed=1)


def make_reference_case(name, reference, x, **constants):
    """Return a case that compares the op `name`, which has no CPU kernel, with `reference`."""

    def apply_transform(x):
        if tf.executing_eagerly():
            return reference(x)
        # TensorFlow rejects deprecated ops unless the graph has an old enough producer version.
        tf.import_graph_def(tf.compat.v1.GraphDef(versions={"producer": 1}))
        return getattr(tf.raw_ops, name)(input=x, **constants)

    case = Case(apply_transform, x, modes=["direct", "export"])
    case.op = name
    return case


def chain_transforms(x):
    """Transform real `x` to a real result, so that each transform's gradient is compared."""
    spectrum = tf.raw_ops.RFFT2D(input=x, fft_length=[5, 6])
    spectrum = tf.raw_ops.IFFT(input=tf.raw_ops.FFT2D(input=spectrum))
    return tf.raw_ops.IRFFT(input=spectrum, fft_length=[6])


def apply_float64_transforms(x):
    spectrum = tf.raw_ops.RFFT(input=x, fft_length=[5], Tcomplex=tf.complex128)
    return spectrum, tf.raw_ops.IRFFT(input=spectrum, fft_length=[5], Treal=tf.float64)


COMPLEX_OPS = ["FFT", "FFT2D", "FFT3D", "IFFT", "IFFT2D", "IFFT3D"]

CASES = {
    **{name.lower(): op(name, input=COMPLEX_SIGNAL, dtypes=COMPLEX) for name in COMPLEX_OPS},
    **{
        f"batch-{name.lower()}": make_reference_case(
            f"Batch{name}", getattr(tf.signal, name.lower()), COMPLEX_SIGNAL
        )
        for name in COMPLEX_OPS
    },
    "rfft": op("RFFT", input=REAL_SIGNAL, fft_length=[6]),
    "rfft2d-crops": op("RFFT2D", input=REAL_SIGNAL, fft_length=[3, 5]),
    "rfft3d-crops": op("RFFT3D", input=REAL_SIGNAL, fft_length=[4, 2, 4]),
    "irfft-ignores-imaginary-dc-and-nyquist": op("IRFFT", input=COMPLEX_SIGNAL, fft_length=[10]),
    "irfft2d-odd-length": op("IRFFT2D", input=COMPLEX_SIGNAL, fft_length=[4, 7]),
    "irfft3d-crops": op("IRFFT3D", input=COMPLEX_SIGNAL, fft_length=[3, 5, 4]),
    "gradients": Case(chain_transforms, REAL_SIGNAL),
    "float64": Case(
        apply_float64_transforms, REAL_SIGNAL.astype(np.float64), modes=["direct", "jit"]
    ),
    "length-one": op("IRFFT", input=COMPLEX_SIGNAL, fft_length=[1], modes=DIRECT),
    "empty-batch": op("RFFT", input=normal(0, 6), fft_length=[6], modes=DIRECT),
    "empty-signal": op("FFT", input=COMPLEX_SIGNAL[..., :0], modes=DIRECT),
    "fftnd-crops": make_reference_case(
        "FFTND",
        lambda x: tf.signal.fft2d(x[..., :3, :]),
        COMPLEX_SIGNAL,
        fft_length=[3, 6],
        axes=[-2, -1],
    ),
    "fftnd-four-axes": make_reference_case(
        "FFTND",
        lambda x: np.fft.fftn(x).astype(np.complex64),
        COMPLEX_SIGNAL,
        fft_length=COMPLEX_SIGNAL.shape,
        axes=[0, 1, 2, 3],
    ),
    "ifftnd-pads": make_reference_case(
        "IFFTND",
        lambda x: tf.signal.ifft(tf.pad(x, [[0, 2]])),
        COMPLEX_SIGNAL[0, 0, 0],
        fft_length=[8],
        axes=[0],
    ),
    "rfftnd": make_reference_case(
        "RFFTND", lambda x: tf.signal.rfft2d(x, [4, 5]), REAL_SIGNAL, fft_length=[4, 5], axes=[2, 3]
    ),
    "irfftnd": make_reference_case(
        "IRFFTND",
        lambda x: tf.signal.irfft2d(x, [5, 8]),
        COMPLEX_SIGNAL,
        fft_length=[5, 8],
        axes=[2, 3],
    ),
    "rfft-does-not-pad": op("RFFT", input=REAL_SIGNAL, fft_length=[8], raises="at least 8"),
    "irfft-does-not-pad": op("IRFFT", input=COMPLEX_SIGNAL, fft_length=[12], raises="at least 7"),
    "too-few-axes": op("FFT2D", input=COMPLEX_SIGNAL[0, 0, 0], raises="rank >= 2"),
    "negative-length": op("RFFT", input=REAL_SIGNAL, fft_length=np.int32([-1]), raises=">= 0"),
    "mixed-precision": op(
        "RFFT", input=REAL_SIGNAL, fft_length=[6], Tcomplex=tf.complex128, raises="same precision"
    ),
}
test_matches_tensorflow = table(CASES)
