"""GLIDE: a small Llama whose layers also attend to the target's keys and values."""

from functools import partial

import torch

from .layers import PICKLE, SAFETENSORS, Head, Shape, attention, on_cpu, rope

CROSS_THETA = 10000.0  # whatever the target's base and the drafter's own


class Glide(Head):
    kind = "glide"

    @on_cpu
    def logits(self, context, path, drafts=None):
        x = self.embed([*context, *path], "model.embed_tokens")
        for index in range(self.shape.layers):
            layer, source = f"model.layers.{index}", self.target.layers - self.shape.layers + index
            x = self.add_attention(layer, x)
            x = x + self.cross_attention(layer, x, *self.target.keys_and_values(context, source))
            x = self.add_mlp(layer, x)
        return self.project(self.norm("model.norm", x[-1]))

    def cross_attention(self, layer, x, keys, values):
        positions = torch.arange(len(x))
        q = self.linear(f"{layer}.cross_attn.q_proj", x).unflatten(-1, (self.target.heads, -1))
        # The keys end before the root, so the root and the drafts see them all.
        visible = torch.arange(len(keys)) < positions.clamp(min=1)[:, None]
        mixed = attention(rope(q, positions, CROSS_THETA), keys, values, visible)
        return self.linear(f"{layer}.cross_attn.o_proj", mixed)


def glide(weights, target, layers, file):
    shape = Shape.unlike(target, square=True, hidden=target.hidden + 32, layers=layers)
    large = target.heads * target.head_dim
    weights.add_table("model.embed_tokens", shape.vocab, shape.hidden)
    for index in range(layers):
        layer = f"model.layers.{index}"
        weights.add_layer(layer, shape)
        weights.add_linear(f"{layer}.cross_attn.q_proj", large, shape.hidden)
        weights.add_linear(f"{layer}.cross_attn.o_proj", shape.hidden, large, 0.7)
    weights.add_norm("model.norm", shape.hidden)
    weights.add_lm_head(shape)
    config = shape.config(without=["head_dim"]) | {
        "architectures": ["LlamaForCausalLM"],
        "large_hidden_size": large,
        "large_num_attention_heads": target.heads,
    }
    weights.save(config, file)
    return Glide(weights, target, shape)


LAYOUTS = {
    "glide": partial(glide, layers=1, file=PICKLE),
    "glide-2-layers": partial(glide, layers=2, file=SAFETENSORS),
}
