"""The nn op family."""

from graphlax_nn import (  # noqa: F401
    activations,
    batch_norm,
    beam_search,
    convolution,
    ctc,
    data_formats,
    fused,
    gru,
    isotonic,
    local_response,
    lstm,
    morphology,
    pooling,
    softmax,
    top_k,
)
from graphlax_nn.registry import family

__all__ = ["family"]
