"""Random checkpoints small enough to run thousands of steps in a test."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BOS, EOS, END_OF_TURN = 0, 1, 2
VOCAB = 259
TINY_CONFIG = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # large enough for the context to matter
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def make_tokenizer(chat_template=CHAT_TEMPLATE, reverse=False):
    """One token a byte. It adds a BOS, and so does its chat template."""
    specials = ["<s>", "</s>", "<|end|>"]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(specials + alphabet)}, []))
    backend.add_special_tokens(specials)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


def make_model(family="llama", seed=0, **settings):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TINY_CONFIG | settings))
    for name, parameter in model.named_parameters():  # zero biases and unit norms would hide faults
        if parameter.ndim == 1:
            parameter.data.normal_(0.0 if name.endswith("bias") else 1.0, 0.2)
    return model.eval()


def save_model(folder, family="llama", seed=0, tokenizer=None, **settings):
    make_model(family, seed, **settings).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return folder


def save_reciter(folder, text_ids, tokenizer=None, **settings):
    """A model that follows each token of `text_ids` by the next, and any other by the first."""
    assert len(set(text_ids)) == len(text_ids)
    tokenizer = tokenizer or make_tokenizer()
    vocab = len(tokenizer)
    model = make_model(hidden_size=272, num_hidden_layers=1, vocab_size=vocab, **settings)
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight.zero_()
        model.model.layers[0].mlp.down_proj.weight.zero_()
        model.model.norm.weight.fill_(1)
        model.model.embed_tokens.weight.copy_(torch.eye(vocab, 272))
        following = torch.full((vocab,), text_ids[0])
        following[text_ids[:-1]] = torch.tensor(text_ids[1:])
        model.lm_head.weight.zero_()[following, torch.arange(vocab)] = 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def reference_greedy(model, prompt, count):
    """transformers' greedy continuation, without a cache and without stopping."""
    ids = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            ids.append(int(model(torch.tensor([ids]), logits_to_keep=1).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def fp8_weights(weight, groups):
    """The weight in FP8, and its scales [groups, outputs], for groups of 128 inputs if several."""
    parts = weight.float().split(128 if groups > 1 else weight.shape[1], dim=1)
    scales = torch.stack([part.abs().amax(1) / 448 for part in parts])
    assert len(scales) == groups
    scaled = [part / scale[:, None] for part, scale in zip(parts, scales, strict=True)]
    return torch.cat(scaled, dim=1).to(torch.float8_e4m3fn), scales
