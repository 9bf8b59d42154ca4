"""What the trainable heads share. Modules have the names of the tensors that they are saved as."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from batchspec.layers.attention import AttentionSpec
from batchspec.layers.rotary import Rope, cos_sin_table, is_proportional
from batchspec.models.decoder import Decoder
from batchspec.training.teacher import TeacherBatch
from batchspec_kernels.attention.rope import rotate_pairs

# A head sees too little text to gain by an MLP as wide as the target's. In a narrow head, a wider
# one costs next to nothing: its time goes to launching kernels.
_FREE_INTERMEDIATE = 4096
_WIDEST_HEAD = 256  # Attention with wider heads is slower, here and in other engines.
_LLAMA_ROPE: Rope = {"rope_type": "default", "rope_theta": 10000.0}


class Rotary:
    """It applies a layer's RoPE to [rows, tokens, heads * head_dim], and parts the heads."""

    def __init__(self, spec: AttentionSpec, target: Decoder) -> None:
        self._head_dim, context = spec.head_dim, target.spec.context
        self._cos_sin, self._proportional = None, is_proportional(spec.rope)
        if spec.rope:
            self._cos_sin = cos_sin_table(spec.rope, spec.head_dim, context, target.device)

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        heads: Tensor = x.unflatten(2, (-1, self._head_dim))
        if self._cos_sin is None:
            return heads
        cos, sin = self._cos_sin[positions].unsqueeze(-2).chunk(2, -1)
        return rotate_pairs(heads, cos, sin, self._proportional).to(x.dtype)


def layer_shape(target: Decoder) -> tuple[AttentionSpec, int]:
    """Returns a head's attention, which is modelled on one of the target's, and its MLP width."""
    # A sliding layer's RoPE may not reach far enough, so it copies a full one if there is one.
    spec = max(target.attention, key=lambda spec: (bool(spec.rope), not spec.window))
    # A Llama layer rotates whole heads, along one axis.
    given = (spec.rope or _LLAMA_ROPE).items()
    rope = {key: value for key, value in given if not key.startswith(("partial", "mrope"))}
    if is_proportional(rope):
        rope = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
    hidden = target.spec.hidden
    intermediate = max(2 * hidden, min(8 * hidden, _FREE_INTERMEDIATE))
    return replace(spec, rope=rope, head_dim=min(spec.head_dim, _WIDEST_HEAD)), intermediate


class Layer(nn.Module):
    """A Llama layer over [rows, tokens, ...]."""

    def __init__(self, target: Decoder, inputs: int, rope: Rope | None = None) -> None:
        super().__init__()
        spec, self.intermediate = layer_shape(target)
        spec = replace(spec, rope=rope or spec.rope)
        assert spec.rope is not None
        self.spec, self.rope = spec, spec.rope
        hidden, eps = target.spec.hidden, target.norm.eps
        q, kv = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.self_attn = projections(q=(inputs, q), k=(inputs, kv), v=(inputs, kv), o=(q, hidden))
        widening = (hidden, self.intermediate)
        self.mlp = projections(gate=widening, up=widening, down=widening[::-1])
        self.input_layernorm = nn.RMSNorm(hidden, eps)
        self.post_attention_layernorm = nn.RMSNorm(hidden, eps)
        self.rotated = Rotary(spec, target)

    def keys_and_values(self, x: Tensor, positions: Tensor) -> Tensor:
        """Returns [rows, tokens, 2, kv_heads, head_dim]."""
        keys = self.rotated(self.self_attn["k_proj"](x), positions)
        return torch.stack([keys, self.self_attn["v_proj"](x).view_as(keys)], 2)

    def queries(self, x: Tensor, positions: Tensor) -> Tensor:
        """Returns [rows, tokens, heads, head_dim]."""
        return self.rotated(self.self_attn["q_proj"](x), positions)

    def with_mlp(self, residual: Tensor) -> Tensor:
        x = self.post_attention_layernorm(residual)
        delta: Tensor = self.mlp["down_proj"](
            silu(self.mlp["gate_proj"](x)) * self.mlp["up_proj"](x)
        )
        return residual + delta


class Student(nn.Module, ABC):
    """A head in float32, whose LM head starts as the target's rows for `ids`."""

    aux_layers: tuple[int, ...] = ()
    reads_kv = False  # It attends to the KV of the target's last layer.
    window = 0  # A token sees this many positions, its own included. 0 means all of them.

    def __init__(self, target: Decoder, ids: Tensor) -> None:
        super().__init__()
        self.spec, self.ids = target.spec, ids
        self.lm_head = nn.Linear(target.spec.hidden, len(ids), bias=False)
        self.lm_head.weight.data.copy_(target.lm_head.weight[ids])
        self.norm = nn.RMSNorm(target.spec.hidden, target.norm.eps)
        self.norm.weight.data.copy_(target.norm.weight)

    @abstractmethod
    def calibrate(self, batches: Iterator[TeacherBatch]) -> None:
        """Sets the initial weights from the target's states, whose scale differs by model."""

    def lr_multiplier(self, matrix: str) -> float:
        """Returns the factor on the named matrix's learning rate. 1 suits a random start."""
        return 1.0

    @abstractmethod
    def steps(self, teacher: TeacherBatch) -> Iterator[Tensor]:
        """Yields each step's logits [rows, anchors, draft vocab], as the engine would get them."""

    @abstractmethod
    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Returns the config and the tensors."""

    def _common(self, layer: Layer) -> tuple[dict[str, Any], dict[str, Tensor]]:
        spec, heads, rope = self.spec, layer.spec, layer.rope
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        config = {
            "model_type": "llama",
            "vocab_size": spec.vocab,
            "draft_vocab_size": len(self.ids),
            "hidden_size": spec.hidden,
            "intermediate_size": layer.intermediate,
            "num_hidden_layers": 1,
            "num_attention_heads": heads.heads,
            "num_key_value_heads": heads.kv_heads,
            "head_dim": heads.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": self.norm.eps,
            "max_position_embeddings": spec.context,
            # transformers 4 reads only these two keys, and 5 reads them too.
            "rope_theta": rope["rope_theta"],
            "rope_scaling": None if rope["rope_type"] == "default" else scaling,
            "tie_word_embeddings": False,
        }
        ids = self.ids.cpu()
        marked = torch.zeros(spec.vocab, dtype=torch.bool).index_fill_(0, ids, True)
        maps = {"d2t": ids - torch.arange(len(ids)), "t2d": marked}
        return config, maps | {"lm_head.weight": self.lm_head.weight}


def projections(**sizes: tuple[int, int]) -> nn.ModuleDict:
    """Each keyword names a projection, and gives its inputs and outputs."""
    return nn.ModuleDict({f"{n}_proj": nn.Linear(*size, bias=False) for n, size in sizes.items()})


def inverse_size(values: Tensor) -> Tensor:
    """Returns, for each channel of [rows, length, ...], what scales it to about 1.

    The first token is left out: many models give it values a hundred times the others'.
    """
    size = values[:, 1:].float().square().mean((0, 1)).sqrt()
    return 1 / (size + 0.1 * size.median() + 1e-12)
