"""Starts some of an EAGLE head's attention heads as induction heads, by linear regression.

An induction head finds where the text was in the same state before, and reads what came next.
Gradient descent is slow to discover that, since matching and copying help only together. So a key
starts as a position's whitened draft state, and a query as a prediction of the next position's.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from batchspec.core.errors import BatchspecError
from batchspec.layers.rotary import Rope
from batchspec.training.student import Layer

# With this base, most of a head's dimensions hardly turn within the window, and can match content.
ROPE: Rope = {"rope_type": "default", "rope_theta": 1e7}
_REACH = 100  # Content is matched in the dimensions that turn under a radian in so many positions.
_SHARE = 0.5  # This share of the KV heads is fitted, and the others start at random.
_MATCH_LOGIT = 15.0  # A query gives the key that it predicts this attention logit, on average.
_LEAST_LOGIT = 1e-3  # This bounds the scale if the states cannot be predicted at all.
# The inputs have a mean square of 1, so whitening damps only the dominant directions. Whitening
# fully would give rare states the largest keys.
_REGRESSION_RIDGE, _WHITENING_RIDGE = 0.03, 10.0


@torch.no_grad()
def start_induction_heads(layer: Layer, examples: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Each example has the layer's inputs [tokens, 2 * hidden], and the next draft states.

    An input is an embedding and then a draft state. All are normalised, and in float32.
    """
    spec = layer.spec
    queries, keys = (layer.self_attn.get_parameter(f"{name}_proj.weight") for name in "qk")
    hidden = keys.shape[1] // 2
    gram, cross, count = *(keys.new_zeros(2 * hidden, n * hidden) for n in (2, 1)), 0
    for x, following in examples:
        gram.addmm_(x.T, x)
        cross.addmm_(x.T, following)
        count += len(x)
    if not gram.isfinite().all():
        raise BatchspecError("the target's hidden states overflowed; try a wider model.dtype")
    gram, cross = gram.div_(count), cross.div_(count)
    inputs_factor = _cholesky(gram, _REGRESSION_RIDGE)
    states_factor = _cholesky(gram[hidden:, hidden:], _WHITENING_RIDGE).T

    pairs = spec.head_dim // 2
    frequencies = ROPE["rope_theta"] ** (-torch.arange(pairs, device=keys.device) / pairs)
    slow = (frequencies * _REACH < 1).repeat(2).nonzero()[:, 0]
    key_rows = keys.view(spec.kv_heads, spec.head_dim, -1)
    query_rows = queries.view(spec.kv_heads, -1, *key_rows.shape[1:])
    for head in range(max(1, int(_SHARE * spec.kv_heads))):
        # Each head compares its own random projection of the whitened states.
        directions = torch.randn(hidden, len(slow), device=keys.device)
        key = torch.linalg.solve_triangular(states_factor, directions, upper=True)
        covariance = cross @ key  # It relates the inputs to the next position's key.
        query = torch.cholesky_solve(covariance, inputs_factor)
        logit = (query * covariance).sum() / spec.head_dim**0.5
        scale = (_MATCH_LOGIT / logit.clamp(min=_LEAST_LOGIT)).sqrt()
        key_rows[head, slow] = scale * torch.cat([torch.zeros_like(key), key]).T
        query_rows[head, :, slow] = scale * query.T


def _cholesky(gram: Tensor, ridge: float) -> Tensor:
    ridged = gram.clone()
    ridged.diagonal().add_(ridge)
    lower: Tensor = torch.linalg.cholesky(ridged)
    return lower
