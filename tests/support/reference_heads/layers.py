"""What the layouts share: the target's states, random checkpoints and a decoder layer's maths."""

import copy
import json
import math
from dataclasses import dataclass
from functools import wraps

import torch
from safetensors.torch import save_file
from torch.nn.functional import silu
from transformers import Cache

SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"


def on_cpu(function):
    @wraps(function)
    def wrapped(*args, **kwargs):
        with torch.device("cpu"), torch.no_grad():
            return function(*args, **kwargs)

    return wrapped


def rms(x):
    return float(x.square().mean().sqrt())


class Target:
    def __init__(self, model):
        self.model = copy.deepcopy(model).to("cpu", torch.float32)
        config = model.config
        self.vocab, self.hidden = config.vocab_size, config.hidden_size
        self.layers, self.heads = config.num_hidden_layers, config.num_attention_heads
        self.head_dim = getattr(config, "head_dim", None) or self.hidden // self.heads
        self.embedding = self.model.get_input_embeddings().weight.detach()
        self.lm_head = self.model.get_output_embeddings().weight.detach()
        self._tokens = self._output = self._before_norm = None
        self.model.base_model.norm.register_forward_pre_hook(
            lambda module, inputs: setattr(self, "_before_norm", inputs[0])
        )

    def run(self, context):
        """The pass over everything before the root."""
        tokens = list(context[:-1])
        if tokens != self._tokens:
            self._output = self.model.base_model(
                torch.tensor([tokens]), use_cache=True, output_hidden_states=True
            )
            self._tokens = tokens
        return self._output

    def final_states(self, context):
        """[n, H], after the final norm."""
        return self.run(context).last_hidden_state[0]

    def taps(self, context, taps):
        """[n, taps * H]. Tap k is the residual stream entering layer k."""
        # hidden_states[L] is normalised, and tap L is not.
        states = [*self.run(context).hidden_states[: self.layers], self._before_norm]
        return torch.cat([states[k][0] for k in taps], -1)

    def tap_size(self, taps):
        return rms(self.taps(range(3, 20), taps))

    def keys_and_values(self, context, layer):
        """Both [n, kv heads, d]; the keys are rotated."""
        # The output's name for the cache differs between versions of transformers.
        (cache,) = (value for value in self.run(context).values() if isinstance(value, Cache))
        cached = cache.layers[layer]
        return cached.keys[0].transpose(0, 1), cached.values[0].transpose(0, 1)


@dataclass
class Shape:
    """A drafter's layer settings. The reference reads these, never the config it writes."""

    vocab: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: int = 1
    mlp: int = 80
    eps: float = 4e-3  # large enough for the target's value to give other logits
    theta: float = 700.0
    scaling: dict | None = None

    @classmethod
    def unlike(cls, target, square=False, **settings):
        """With `square`, heads * head_dim = hidden, so the config may leave out head_dim."""
        hidden, head_dim = settings.pop("hidden", target.hidden), 16 if target.head_dim > 16 else 32
        heads, kv_heads = (hidden // head_dim, 1) if square else (6, 3)
        return cls(target.vocab, hidden, heads, kv_heads, head_dim, **settings)

    def config(self, model_type="llama", without=(), nested_rope=False):
        config = {
            "model_type": model_type,
            "vocab_size": self.vocab,
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "hidden_act": "silu",
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "rms_norm_eps": self.eps,
            "max_position_embeddings": 2048,
            "tie_word_embeddings": False,
        }
        if nested_rope:
            rope = self.scaling or {"rope_type": "default"}
            config["rope_parameters"] = rope | {"rope_theta": self.theta}
        else:
            config |= {"rope_theta": self.theta, "rope_scaling": self.scaling}
        return {key: value for key, value in config.items() if key not in without}


def speculators_config(algorithm, architecture, layer_config, **settings):
    return {
        "architectures": [architecture],
        "speculators_model_type": algorithm,
        "speculators_config": {"algorithm": algorithm, "verifier": {"name_or_path": "tiny/target"}},
        "transformer_layer_config": layer_config,
        **settings,
    }


class Checkpoint(dict):
    """Tensors under their published names. Floats are held in fp32."""

    def __init__(self, folder, seed):
        self.folder, self.generator = folder, torch.Generator().manual_seed(seed)

    def random(self, *size):
        return torch.randn(size, generator=self.generator, dtype=torch.float32)

    def add_linear(self, name, rows, columns, gain=1.0, bias=False):
        """`gain` is the size of the outputs for inputs of size one."""
        self[f"{name}.weight"] = self.random(rows, columns) * gain / math.sqrt(columns)
        if bias:
            self[f"{name}.bias"] = 0.3 * self.random(rows)

    def add_norm(self, name, size):
        self[f"{name}.weight"] = 1 + 0.2 * self.random(size)

    def add_table(self, name, rows, columns):
        self[f"{name}.weight"] = self.random(rows, columns)

    def add_copy(self, name, tensor):
        """A frozen copy of the target's tensor, with noise so that using the original shows."""
        self[f"{name}.weight"] = tensor + 0.2 * rms(tensor) * self.random(*tensor.shape)

    def add_lm_head(self, shape, reduced=False):
        """Returns the size of the draft vocabulary."""
        size = shape.vocab * 5 // 8 if reduced else shape.vocab
        self.add_linear("lm_head", size, shape.hidden, 2.0)
        if reduced:
            ids = torch.randperm(shape.vocab, generator=self.generator)[:size].sort().values
            self["d2t"] = ids - torch.arange(size)
            self["t2d"] = torch.isin(torch.arange(shape.vocab), ids)
        return size

    def add_layer(self, name, shape, width=None, input_norm=True, qk_norm=False, qkv_bias=False):
        """`width` is that of the attention's input."""
        hidden, d, width = shape.hidden, shape.head_dim, width or shape.hidden
        self.add_linear(f"{name}.self_attn.q_proj", shape.heads * d, width, 1.5, qkv_bias)
        self.add_linear(f"{name}.self_attn.k_proj", shape.kv_heads * d, width, 1.5, qkv_bias)
        self.add_linear(f"{name}.self_attn.v_proj", shape.kv_heads * d, width, 1.0, qkv_bias)
        self.add_linear(f"{name}.self_attn.o_proj", hidden, shape.heads * d, 0.8)
        self.add_linear(f"{name}.mlp.gate_proj", shape.mlp, hidden)
        self.add_linear(f"{name}.mlp.up_proj", shape.mlp, hidden)
        self.add_linear(f"{name}.mlp.down_proj", hidden, shape.mlp)
        self.add_norm(f"{name}.post_attention_layernorm", hidden)
        if input_norm:
            self.add_norm(f"{name}.input_layernorm", hidden)
        if qk_norm:
            self.add_norm(f"{name}.self_attn.q_norm", d)
            self.add_norm(f"{name}.self_attn.k_norm", d)

    def save(self, config, file=SAFETENSORS, dtype=torch.float32):
        """Also rounds the held tensors to the stored values."""
        stored = {k: v.to(dtype) if v.is_floating_point() else v for k, v in self.items()}
        self.update({k: v.float() for k, v in stored.items() if v.is_floating_point()})
        self.folder.mkdir(parents=True, exist_ok=True)
        config = config | {"torch_dtype": str(dtype).removeprefix("torch.")}
        (self.folder / "config.json").write_text(json.dumps(config, indent=2))
        (torch.save if file == PICKLE else save_file)(stored, self.folder / file)


def rope(x, positions, theta, scaling=None):
    """x is [rows, heads, d]; channel c turns with channel c + d/2."""
    d = x.shape[-1]
    frequency = theta ** (-torch.arange(0, d, 2, dtype=torch.float64) / d)
    if scaling:
        assert scaling["rope_type"] == "llama3"
        turns = scaling["original_max_position_embeddings"] * frequency / (2 * math.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        unscaled = ((turns - low) / (high - low)).clamp(0, 1)
        frequency = frequency * (unscaled + (1 - unscaled) / scaling["factor"])
    angle = positions[:, None, None] * frequency
    cos, sin = angle.cos().float(), angle.sin().float()
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def attention(q, k, v, visible):
    """q [rows, heads, d], k and v [keys, kv heads, d], visible [rows, keys] -> [rows, heads * d]"""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) / math.sqrt(q.shape[-1])
    weights = scores.masked_fill(~visible, -math.inf).softmax(-1)
    return torch.einsum("hij,jhd->ihd", weights, v).flatten(1)


class Head:
    """The steps of a forward pass, each given the name of its tensors."""

    def __init__(self, weights, target, shape):
        self.weights, self.target, self.shape = weights, target, shape

    def has(self, name):
        return f"{name}.weight" in self.weights

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def norm(self, name, x):
        size = (x.square().mean(-1, keepdim=True) + self.shape.eps).sqrt()
        return x / size * self.weights[f"{name}.weight"]

    def norm_if_stored(self, name, x):
        return self.norm(name, x) if self.has(name) else x

    def embed(self, tokens, name="embed_tokens"):
        return self.weights.get(f"{name}.weight", self.target.embedding)[torch.tensor(tokens)]

    def self_attention(self, layer, x, causal=True, oldest=0):
        """Row i of x has position i, and sees no row before `oldest`, which may differ by row."""
        shape, name, positions = self.shape, f"{layer}.self_attn", torch.arange(len(x))
        q, k, v = (
            self.linear(f"{name}.{part}_proj", x).unflatten(-1, (-1, shape.head_dim))
            for part in "qkv"
        )
        q, k = self.norm_if_stored(f"{name}.q_norm", q), self.norm_if_stored(f"{name}.k_norm", k)
        q, k = (rope(part, positions, shape.theta, shape.scaling) for part in (q, k))
        visible = torch.ones(len(x), len(x), dtype=torch.bool)
        visible = (visible.tril() if causal else visible) & (positions >= oldest)
        return self.linear(f"{name}.o_proj", attention(q, k, v, visible))

    def add_attention(self, layer, x):
        return x + self.self_attention(layer, self.norm_if_stored(f"{layer}.input_layernorm", x))

    def add_mlp(self, layer, x):
        y = self.norm(f"{layer}.post_attention_layernorm", x)
        y = silu(self.linear(f"{layer}.mlp.gate_proj", y)) * self.linear(f"{layer}.mlp.up_proj", y)
        return x + self.linear(f"{layer}.mlp.down_proj", y)

    def project(self, state):
        """[H] -> [draft vocabulary]"""
        return self.weights.get("lm_head.weight", self.target.lm_head) @ state

    def over_target_vocabulary(self, logits):
        ids = torch.arange(len(logits)) + self.weights.get("d2t", 0)
        return logits.new_full((self.target.vocab,), -math.inf).index_copy(0, ids, logits)
