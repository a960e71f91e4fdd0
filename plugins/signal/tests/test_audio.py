import functools

import numpy as np
import tensorflow as tf

from graphlax.testing import Case, normal, op, table, uniform

DIRECT = ["direct"]
AUDIO = normal(100, 2)
POWER = uniform(0, 4, 2, 3, 129)
TONE = np.sin(np.arange(800) * 0.3, dtype=np.float32)[:, None]

make_spectrogram_case = functools.partial(
    op, "AudioSpectrogram", input=AUDIO, window_size=16, stride=5
)
make_mfcc_case = functools.partial(op, "Mfcc", spectrogram=POWER, sample_rate=np.int32(16000))


def compute_keyword_features(audio):
    power = tf.raw_ops.AudioSpectrogram(
        input=audio, window_size=400, stride=160, magnitude_squared=True
    )
    return tf.raw_ops.Mfcc(spectrogram=power, sample_rate=16000)


CASES = {
    "spectrogram": make_spectrogram_case(),
    "spectrogram-pads-to-a-power-of-two": make_spectrogram_case(
        window_size=17, magnitude_squared=True, modes=DIRECT
    ),
    "spectrogram-skips-samples": make_spectrogram_case(window_size=6, stride=23, modes=DIRECT),
    "spectrogram-of-too-few-samples": make_spectrogram_case(window_size=101, modes=DIRECT),
    "spectrogram-needs-channels": make_spectrogram_case(input=AUDIO[:, 0], raises="a matrix"),
    "mfcc": make_mfcc_case(),
    "mfcc-attributes": make_mfcc_case(
        sample_rate=8000,
        lower_frequency_limit=300,
        upper_frequency_limit=3400,
        filterbank_channel_count=10,
        dct_coefficient_count=10,
        modes=DIRECT,
    ),
    "mfcc-clamps-empty-bands": make_mfcc_case(spectrogram=POWER[..., :17], modes=DIRECT),
    "mfcc-past-nyquist-is-zero": make_mfcc_case(sample_rate=np.int32(4000), modes=DIRECT),
    "mfcc-of-a-pure-tone-keeps-low-energy-bands": Case(
        compute_keyword_features, TONE, modes=DIRECT
    ),
    "mfcc-zero-sample-rate": make_mfcc_case(
        sample_rate=np.int32(0), raises="sample_rate must be positive, got 0"
    ),
    "mfcc-too-many-coefficients": make_mfcc_case(dct_coefficient_count=41, raises="Mfcc requires"),
}
test_matches_tensorflow = table(CASES)
