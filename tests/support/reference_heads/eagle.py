"""EAGLE-1/2 and EAGLE-3. Row i has position i and pairs the state at i with token i + 1."""

from dataclasses import replace

import torch

from .layers import PICKLE, Head, Shape, on_cpu, rms, speculators_config


class Eagle(Head):
    kind = "eagle"

    @on_cpu
    def logits(self, context, path, drafts=None):
        tokens, states = [*context[1:], *path], self.verified_states(context)
        for _ in range(len(path) + 1):
            final, fed_back = self.last_row(self.embed(tokens[: len(states)]), states)
            states = torch.cat([states, fed_back[None]])
        return self.over_target_vocabulary(self.project(final))


class Eagle1(Eagle):
    def __init__(self, weights, target, shape, layers, fc="fc", bias=True, qkv_bias=False):
        super().__init__(weights, target, shape)
        self.layers, self.fc = layers, fc
        weights.add_linear(fc, shape.hidden, 2 * shape.hidden, 0.7, bias)
        # Embeddings are much smaller than states, and both halves should matter.
        weights[f"{fc}.weight"][:, : shape.hidden] *= 1.4 / rms(target.embedding)
        for index, layer in enumerate(layers):
            weights.add_layer(layer, shape, input_norm=index > 0, qkv_bias=qkv_bias)

    def verified_states(self, context):
        return self.target.final_states(context)

    def last_row(self, embedded, states):
        x = self.linear(self.fc, torch.cat([embedded, states], -1))
        for layer in self.layers:
            x = self.add_mlp(layer, self.add_attention(layer, x))
        return x[-1], x[-1]


class Eagle3(Eagle):
    def __init__(self, weights, target, shape, taps=None, layers=None, qk_norm=False, flags=()):
        super().__init__(weights, target, shape)
        self.taps = taps or [2, target.layers // 2, target.layers - 3]
        self.layers, self.flags = layers or ["midlayer"], dict.fromkeys(flags, True)
        width = len(self.taps) * target.hidden
        if "norm_before_fc" in flags:
            weights.add_norm("input_norm", width)
        if "fc_norm" in flags:
            for index in range(len(self.taps)):
                weights.add_norm(f"fc_norm.{index}", target.hidden)
        size = 1 if {"norm_before_fc", "fc_norm"} & set(flags) else target.tap_size(self.taps)
        weights.add_linear("fc", shape.hidden, width, 0.7 / size)
        weights.add_layer(self.layers[0], shape, 2 * shape.hidden, qk_norm=qk_norm)
        weights.add_norm(f"{self.layers[0]}.hidden_norm", shape.hidden)
        for layer in self.layers[1:]:
            weights.add_layer(layer, shape, qk_norm=qk_norm)
        weights.add_norm("norm", shape.hidden)

    def verified_states(self, context):
        x = self.target.taps(context, self.taps)
        if "norm_before_fc" in self.flags:
            x = self.norm("input_norm", x)
        if "fc_norm" in self.flags:
            taps = x.chunk(len(self.taps), -1)
            x = torch.cat([self.norm(f"fc_norm.{i}", tap) for i, tap in enumerate(taps)], -1)
        return self.linear("fc", x)

    def last_row(self, embedded, states):
        first, *others = self.layers
        normalised = self.norm(f"{first}.hidden_norm", states)
        both = torch.cat([self.norm(f"{first}.input_layernorm", embedded), normalised], -1)
        residual = normalised if "norm_before_residual" in self.flags else states
        x = self.add_mlp(first, residual + self.self_attention(first, both))
        for layer in others:
            x = self.add_mlp(layer, self.add_attention(layer, x))
        final = self.norm("norm", x[-1])
        return final, final if "norm_output" in self.flags else x[-1]


def eagle1_safeailab(weights, target):
    shape = Shape.unlike(target, square=True, theta=10000.0)
    shape = replace(shape, kv_heads=shape.heads)
    head = Eagle1(weights, target, shape, ["layers.0"])
    weights.add_copy("embed_tokens", target.embedding)
    config = shape.config(without=["head_dim", "num_key_value_heads", "rope_theta", "rope_scaling"])
    weights.save(config | {"architectures": ["LlamaForCausalLM"]}, PICKLE, torch.float16)
    return head


def eagle1_qwen2(weights, target):
    shape = Shape.unlike(target, square=True, layers=2)
    head = Eagle1(weights, target, shape, ["layers.0", "layers.1"], bias=False, qkv_bias=True)
    config = shape.config("qwen2", without=["head_dim", "rope_scaling"])
    weights.save(config | {"architectures": ["Qwen2ForCausalLM"], "bias": False, "qkv_bias": True})
    return head


def eagle1_speculators(weights, target):
    shape = Shape.unlike(target)
    head = Eagle1(weights, target, shape, ["transformer"], fc="fusion_fc")
    weights.add_lm_head(shape)
    settings = {"fusion_bias": True, "layernorms": False}
    weights.save(speculators_config("eagle", "EagleSpeculator", shape.config(), **settings))
    return head


def eagle3_safeailab(weights, target):
    shape = Shape.unlike(target, square=True, theta=10000.0)
    head = Eagle3(weights, target, shape)
    config = shape.config(without=["head_dim", "rope_theta", "rope_scaling"]) | {
        "architectures": ["LlamaForCausalLM"],
        "draft_vocab_size": weights.add_lm_head(shape, reduced=True),
        "max_position_embeddings": 32,
    }
    weights.save(config, PICKLE)
    return head


def eagle3_specforge(weights, target):
    scaling = {  # leaves some frequencies alone, blends some and divides the rest
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 48,
    }
    shape, ids = Shape.unlike(target, scaling=scaling), [0, 2, target.layers - 2]
    head = Eagle3(weights, target, shape, [i + 1 for i in ids])
    config = shape.config() | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": weights.add_lm_head(shape, reduced=True),
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": ids},
    }
    weights.save(config)
    return head


def eagle3_angelslim(weights, target):
    shape = Shape.unlike(target)
    head = Eagle3(weights, target, shape)
    config = shape.config() | {
        "architectures": ["Eagle3LlamaForCausalLM"],
        "draft_vocab_size": weights.add_lm_head(shape),
        "tie_word_embeddings": True,
    }
    weights.save(config)
    return head


def eagle3_speculators(weights, target):
    shape = Shape.unlike(target, hidden=target.hidden + 32, layers=2)
    ids, flags = [1, 3, target.layers - 2], ["norm_before_residual", "norm_before_fc"]
    head = Eagle3(weights, target, shape, ids, ["layers.0", "layers.1"], qk_norm=True, flags=flags)
    weights.add_table("embed_tokens", shape.vocab, shape.hidden)
    config = speculators_config(
        "eagle3",
        "Eagle3Speculator",
        shape.config("qwen3", nested_rope=True),
        draft_vocab_size=weights.add_lm_head(shape, reduced=True),
        target_hidden_size=target.hidden,
        eagle_aux_hidden_state_layer_ids=ids,
    )
    weights.save(config | head.flags)
    return head


def eagle31(weights, target):
    shape = Shape.unlike(target)
    head = Eagle3(weights, target, shape, flags=["fc_norm", "norm_output"])
    config = shape.config() | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": weights.add_lm_head(shape, reduced=True),
    }
    weights.save(config | head.flags)
    return head


def eagle3_deepspec(weights, target):
    shape, ids = Shape.unlike(target), [0, 1, 3, target.layers - 3, target.layers - 2]
    head = Eagle3(weights, target, shape, [i + 1 for i in ids], ["layers.0"], qk_norm=True)
    weights.add_copy("embed_tokens", target.embedding)
    weights.add_lm_head(shape)
    config = shape.config("qwen3", nested_rope=True)
    weights.save(config | {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": ids})
    return head


class Eagle3OnFinalStates(Eagle3):
    def verified_states(self, context):
        return self.target.final_states(context)


def eagle3_nvidia_throughput(weights, target):
    shape = Shape.unlike(target)
    head = Eagle3OnFinalStates(weights, target, shape, layers=["layers.0"])
    del weights["fc.weight"]
    settings = {"use_aux_hidden_state": False, "eagle_aux_hidden_state_layer_ids": []}
    weights.save(modelopt_config(shape, settings))
    return head


def eagle3_nvidia_v3(weights, target):
    shape, ids = Shape.unlike(target), [2, 4, target.layers]
    head = Eagle3(weights, target, shape, ids, ["layers.0"], flags=["norm_before_fc"])
    settings = {"use_aux_hidden_state": True, "eagle_aux_hidden_state_layer_ids": ids}
    weights.save(modelopt_config(shape, settings | head.flags))
    return head


def modelopt_config(shape, settings):
    return shape.config() | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": shape.vocab,
        "eagle_config": settings | {"use_last_layernorm": True, "next_layer_regular": True},
    }


LAYOUTS = {
    "eagle1-safeailab": eagle1_safeailab,
    "eagle1-qwen2": eagle1_qwen2,
    "eagle1-speculators": eagle1_speculators,
    "eagle3-safeailab": eagle3_safeailab,
    "eagle3-specforge": eagle3_specforge,
    "eagle3-angelslim": eagle3_angelslim,
    "eagle3-speculators": eagle3_speculators,
    "eagle31": eagle31,
    "eagle3-nvidia-throughput": eagle3_nvidia_throughput,
    "eagle3-nvidia-v3": eagle3_nvidia_v3,
    "eagle3-deepspec": eagle3_deepspec,
}
