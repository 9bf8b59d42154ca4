"""What the trainable heads share. Modules have the names of the tensors that they are saved as."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention, silu

from batchspec.layers.rotary import cos_sin_table
from batchspec.models.decoder import Decoder
from batchspec.training.teacher import TeacherBatch

# In a narrow head a wider MLP costs next to nothing: its time goes to launching kernels.
_FREE_INTERMEDIATE = 4096


class Layer(nn.Module):
    """A Llama layer with the target's heads and RoPE, over [rows, tokens, ...]."""

    def __init__(self, target: Decoder, inputs: int) -> None:
        super().__init__()
        spec = self._spec = target.spec
        self.intermediate = max(spec.intermediate, min(8 * spec.hidden, _FREE_INTERMEDIATE))
        q, kv = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.self_attn = projections(
            q=(inputs, q), k=(inputs, kv), v=(inputs, kv), o=(q, spec.hidden)
        )
        widening = (spec.hidden, self.intermediate)
        self.mlp = projections(gate=widening, up=widening, down=widening[::-1])
        self.input_layernorm = nn.RMSNorm(spec.hidden, spec.eps)
        self.post_attention_layernorm = nn.RMSNorm(spec.hidden, spec.eps)
        self._cos_sin = cos_sin_table(spec.rope, spec.head_dim, spec.context, target.device)

    def rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        """[rows, tokens, heads * head_dim] -> [rows, tokens, heads, head_dim]"""
        cos, sin = self._cos_sin[positions].unsqueeze(-2).chunk(2, -1)
        first, second = x.unflatten(2, (-1, self._spec.head_dim)).chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    def keys_and_values(self, x: Tensor, positions: Tensor) -> Tensor:
        """[rows, tokens, 2, kv_heads, head_dim]"""
        keys = self.rotated(self.self_attn["k_proj"](x), positions)
        return torch.stack([keys, self.self_attn["v_proj"](x).view_as(keys)], 2)

    def attend(self, x: Tensor, positions: Tensor, kv: Tensor, visible: Tensor) -> Tensor:
        queries = self.rotated(self.self_attn["q_proj"](x), positions)
        delta: Tensor = self.self_attn["o_proj"](attention(queries, kv, visible))
        return delta

    def with_mlp(self, residual: Tensor) -> Tensor:
        x = self.post_attention_layernorm(residual)
        delta: Tensor = self.mlp["down_proj"](
            silu(self.mlp["gate_proj"](x)) * self.mlp["up_proj"](x)
        )
        return residual + delta


class Student(nn.Module, ABC):
    """A head in float32, whose output layer starts as the target's rows for `ids`."""

    taps: tuple[int, ...] = ()

    def __init__(self, target: Decoder, ids: Tensor) -> None:
        super().__init__()
        self.spec, self.ids = target.spec, ids
        self.lm_head = nn.Linear(target.spec.hidden, len(ids), bias=False)
        self.lm_head.weight.data.copy_(target.weights.head.weight[ids])
        self.norm = nn.RMSNorm(target.spec.hidden, target.spec.eps)
        self.norm.weight.data.copy_(target.weights.norm)

    @abstractmethod
    def calibrate(self, teacher: TeacherBatch) -> None:
        """Learn the scale of the target's values, which differs by orders of magnitude."""

    @abstractmethod
    def steps(self, teacher: TeacherBatch) -> Iterator[Tensor]:
        """For each step, the logits [rows, anchors, draft vocab] that the engine would compute."""

    @abstractmethod
    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The config and the tensors."""

    def _common(self, layer: Layer) -> tuple[dict[str, Any], dict[str, Tensor]]:
        spec = self.spec
        scaling = {key: value for key, value in spec.rope.items() if key != "rope_theta"}
        config = {
            "model_type": "llama",
            "vocab_size": spec.vocab,
            "draft_vocab_size": len(self.ids),
            "hidden_size": spec.hidden,
            "intermediate_size": layer.intermediate,
            "num_hidden_layers": 1,
            "num_attention_heads": spec.heads,
            "num_key_value_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": spec.eps,
            "max_position_embeddings": spec.context,
            # transformers 4 reads only these two keys, and 5 reads them too.
            "rope_theta": spec.rope["rope_theta"],
            "rope_scaling": None if spec.rope["rope_type"] == "default" else scaling,
            "tie_word_embeddings": False,
        }
        ids = self.ids.cpu()
        marked = torch.zeros(spec.vocab, dtype=torch.bool).index_fill_(0, ids, True)
        maps = {"d2t": ids - torch.arange(len(ids)), "t2d": marked}
        return config, maps | {"lm_head.weight": self.lm_head.weight}


def projections(**sizes: tuple[int, int]) -> nn.ModuleDict:
    """By name: inputs and outputs."""
    return nn.ModuleDict({f"{n}_proj": nn.Linear(*size, bias=False) for n, size in sizes.items()})


def attention(queries: Tensor, kv: Tensor, visible: Tensor) -> Tensor:
    """`visible` is [rows, queries, keys]. Returns [rows, queries, heads * head_dim]."""
    group = queries.shape[2] // kv.shape[3]
    keys, values = kv.to(queries.dtype).repeat_interleave(group, 3).permute(2, 0, 3, 1, 4)
    # Not cuDNN's kernels, which are compiled anew for every length.
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(backends):
        mixed = scaled_dot_product_attention(
            queries.transpose(1, 2), keys, values, visible[:, None]
        )
    return mixed.transpose(1, 2).flatten(2)


def inverse_size(values: Tensor) -> Tensor:
    """For each channel of [rows, length, ...], what scales it to about 1.

    The first token is left out: many models give it values a hundred times the others'.
    """
    size = values[:, 1:].float().square().mean((0, 1)).sqrt()
    return 1 / (size + 0.1 * size.median() + 1e-12)
