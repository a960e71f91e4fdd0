"""The fused spectrogram and cepstrum ops of speech models."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_signal.registry import family

MIN_BAND_ENERGY = 1e-12


@family.kernel("AudioSpectrogram")
def lower_audio_spectrogram(ctx: XlaOpKernelContext) -> jax.Array:
    """Transform [samples, channels] to [channels, frames, bins], with a periodic Hann window."""
    audio = ctx.input("input", rank=2)
    window_size = ctx.attr("window_size")
    stride = ctx.attr("stride")
    is_squared = ctx.attr("magnitude_squared")
    if window_size < 2:
        raise InvalidArgumentError(f"window_size must be > 1, got {window_size}")
    if stride < 1:
        raise InvalidArgumentError(f"stride must be > 0, got {stride}")
    sample_count, channel_count = audio.shape
    fft_length = 1 << (window_size - 1).bit_length()
    if sample_count < window_size:
        return jnp.zeros((channel_count, 0, fft_length // 2 + 1), np.float32)

    starts = lax.iota(np.int32, (sample_count - window_size) // stride + 1) * stride
    extract_frames = jax.vmap(
        lambda start: lax.dynamic_slice_in_dim(audio.T, start, window_size, 1), out_axes=1
    )
    # A logarithm usually follows, and would magnify the float32 noise in low-energy bins.
    dtype = np.float32 if ctx.backend == "tpu" else np.float64
    window = np.hanning(window_size + 1)[:-1].astype(dtype)
    spectrum = jnp.fft.rfft(extract_frames(starts).astype(dtype) * window, fft_length)
    power = (lax.square(spectrum.real) + lax.square(spectrum.imag)).astype(np.float32)
    return power if is_squared else lax.sqrt(power)


@family.kernel("Mfcc")
def lower_mfcc(ctx: XlaOpKernelContext) -> jax.Array:
    """Return the DCT of the logarithms of the mel bands of the power `spectrogram`."""
    power, sample_rate = ctx.input("spectrogram", rank=3), ctx.input("sample_rate", rank=0)
    low, high = ctx.attr("lower_frequency_limit"), ctx.attr("upper_frequency_limit")
    band_count = ctx.attr("filterbank_channel_count")
    coefficient_count = ctx.attr("dct_coefficient_count")
    bin_count = power.shape[-1]
    if bin_count < 2 or not 0 <= low < high or not 1 <= coefficient_count <= band_count:
        raise InvalidArgumentError(
            "Mfcc requires spectrogram.shape[2] >= 2, 0 <= lower_frequency_limit < "
            "upper_frequency_limit and 1 <= dct_coefficient_count <= filterbank_channel_count, "
            f"got spectrogram.shape[2]={bin_count}, lower_frequency_limit={low}, "
            f"upper_frequency_limit={high}, dct_coefficient_count={coefficient_count} and "
            f"filterbank_channel_count={band_count}"
        )
    ctx.check(sample_rate > 0, "sample_rate must be positive, got {}", sample_rate)

    bin_width = 0.5 * sample_rate.astype(np.float64) / (bin_count - 1)
    first_bin, last_bin = lax.floor(1.5 + low / bin_width), lax.floor(high / bin_width)
    index = lax.iota(np.float64, bin_count)
    magnitudes = jnp.where((index >= first_bin) & (index <= last_bin), lax.sqrt(power), 0)
    energies = magnitudes @ _build_mel_filters(index * bin_width, low, high, band_count)
    cepstrum = lax.log(jnp.maximum(energies, MIN_BAND_ENERGY)) @ _build_dct_basis(
        band_count, coefficient_count
    )
    # TensorFlow returns zeros if the filters extend past the last bin.
    return jnp.where(last_bin < bin_count, cepstrum, 0)


def _convert_hertz_to_mel(hertz: Any) -> jax.Array:
    return 1127 * jnp.log1p(hertz / 700)


def _build_mel_filters(
    frequencies: jax.Array, low: float, high: float, band_count: int
) -> jax.Array:
    """Return triangular filters, evenly spaced in mels, that end at the adjacent centres."""
    position = (
        (_convert_hertz_to_mel(frequencies) - _convert_hertz_to_mel(low))
        / (_convert_hertz_to_mel(high) - _convert_hertz_to_mel(low))
        * (band_count + 1)
    )
    distance = lax.abs(position[:, None] - np.arange(1.0, band_count + 1))
    return jnp.maximum(1 - distance, 0).astype(np.float32)


def _build_dct_basis(size: int, vector_count: int) -> np.ndarray:
    """Return the first `vector_count` basis vectors of the DCT-II, as columns."""
    angles = np.outer(np.arange(size) + 0.5, np.arange(vector_count)) * np.pi / size
    return (np.sqrt(2 / size) * np.cos(angles)).astype(np.float32)
