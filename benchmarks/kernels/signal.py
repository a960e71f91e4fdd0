"""Fourier transforms and audio features."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.kernels import Builder
from benchmarks.workloads.tables import sample_normal_array


def make_builder(
    function: Callable[..., Any], small: Any, large: Any, dtype: type = np.float32
) -> Builder:
    shapes = {"small": small, "large": large}
    return lambda size: (tf.function(function), (sample_normal_array(*shapes[size]).astype(dtype),))


def compute_mfcc(audio: tf.Tensor) -> Any:
    power = tf.raw_ops.AudioSpectrogram(
        input=audio, window_size=480, stride=160, magnitude_squared=True
    )
    return tf.raw_ops.Mfcc(spectrogram=power, sample_rate=16000)


CASES = {
    "fft": make_builder(lambda x: tf.signal.fft(x), (4, 256), (512, 4096), np.complex64),
    "fft2d": make_builder(lambda x: tf.signal.fft2d(x), (32, 32), (4, 512, 512), np.complex64),
    "rfft": make_builder(lambda x: tf.signal.rfft(x), (1, 512), (2048, 1024)),
    "irfft": make_builder(lambda x: tf.signal.irfft(x), (1, 257), (2048, 513), np.complex64),
    "mfcc": make_builder(compute_mfcc, (16000, 1), (480000, 2)),
}
