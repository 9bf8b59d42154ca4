"""DFlash and DSpark: one pass over a block of masks drafts every token."""

from functools import partial

import torch

from .layers import Head, Shape, on_cpu, speculators_config

RANK = 24
SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}


class DFlash(Head):
    kind = "dflash"

    def __init__(self, weights, target, taps, block, anchor_predicts=False, layers=2):
        shape = Shape.unlike(target, layers=layers)
        super().__init__(weights, target, shape)
        self.taps, self.block, self.mask = taps, block, target.vocab - 2
        self.first_slot = 0 if anchor_predicts else 1
        self.most_drafts = block - self.first_slot
        self.confidence_with_markov = False
        self.first_layer = lambda anchor, rows: {"causal": False}  # its mask
        gain = 2 / target.tap_size(taps)  # not one, so that skipping hidden_norm shows
        weights.add_linear("fc", shape.hidden, len(taps) * target.hidden, gain)
        weights.add_norm("hidden_norm", shape.hidden)
        for index in range(layers):
            weights.add_layer(f"layers.{index}", shape, qk_norm=True)
        weights.add_norm("norm", shape.hidden)

    def add_dspark_heads(self, draft_vocab, rank=RANK, with_markov=True):
        """Returns the config keys that describe them. Rank zero adds neither head."""
        self.confidence_with_markov = with_markov = with_markov and rank > 0
        if rank:
            self.weights.add_table("markov_head.markov_w1", self.target.vocab, rank)
            self.weights.add_linear("markov_head.markov_w2", draft_vocab, rank)
            width = self.shape.hidden + (rank if with_markov else 0)
            self.weights.add_linear("confidence_head.proj", 1, width, bias=True)
        return {
            "markov_rank": rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": rank > 0,
            "confidence_head_with_markov": with_markov,
        }

    def layer_config(self, nested_rope=False):
        layer_types = ["full_attention"] * self.shape.layers
        return self.shape.config("qwen3", nested_rope=nested_rope) | {"layer_types": layer_types}

    def flat_config(self, architecture, nested_rope=False):
        return self.layer_config(nested_rope) | {
            "architectures": [architecture],
            "block_size": self.block,
            "num_target_layers": self.target.layers,
        }

    def slot_state(self, context, path, drafts):
        """The normalised state that predicts the token after `path`; by default in a full block."""
        drafts = self.most_drafts if drafts is None else drafts
        assert len(path) < drafts <= self.most_drafts
        verified = self.norm("hidden_norm", self.linear("fc", self.target.taps(context, self.taps)))
        x = self.embed([context[-1]] + [self.mask] * (self.first_slot + drafts - 1))
        for index in range(self.shape.layers):
            layer = f"layers.{index}"
            rows = torch.cat([verified, self.norm(f"{layer}.input_layernorm", x)])
            # The verified rows only supply keys and values; their outputs are dropped.
            mask = {"causal": False} if index else self.first_layer(len(verified), len(rows))
            x = x + self.self_attention(layer, rows, **mask)[len(verified) :]
            x = self.add_mlp(layer, x)
        return self.norm("norm", x[self.first_slot + len(path)])

    def previous_token(self, context, path):
        return self.weights["markov_head.markov_w1.weight"][[*context, *path][-1]]

    @on_cpu
    def logits(self, context, path, drafts=None):
        logits = self.project(self.slot_state(context, path, drafts))
        if self.has("markov_head.markov_w1"):
            logits += self.linear("markov_head.markov_w2", self.previous_token(context, path))
        return self.over_target_vocabulary(logits)

    @on_cpu
    def confidence(self, context, path, drafts=None):
        if not self.has("confidence_head.proj"):
            return None
        x = self.slot_state(context, path, drafts)
        if self.confidence_with_markov:
            x = torch.cat([x, self.previous_token(context, path)])
        return float(self.linear("confidence_head.proj", x).sigmoid())


def dflash_zlab(weights, target, window=None):
    ids = [0, 3, target.layers - 2]
    head = DFlash(weights, target, [i + 1 for i in ids], block=6)
    nested = {"dflash_config": {"mask_token_id": head.mask, "target_layer_ids": ids}}
    if window:
        nested |= SLIDING | {"sliding_window": window}
        head.first_layer = lambda _, rows: {"oldest": torch.arange(rows)[:, None] + 1 - window}
    weights.save(head.flat_config("DFlashDraftModel") | nested, dtype=torch.bfloat16)
    return head


def dflash_default_ids(weights, target):
    last = target.layers - 3
    ids = [1, round((1 + last) / 2), last]
    head = DFlash(weights, target, [i + 1 for i in ids], block=5, layers=3)
    nested = {"dflash_config": {"mask_token_id": head.mask}}
    weights.save(head.flat_config("DFlashDraftModel") | nested)
    return head


def speculators(weights, target, dspark, older=False, window=None, non_causal=False):
    ids = [1, 4, target.layers - 2]
    head = DFlash(weights, target, ids, block=5, anchor_predicts=dspark and not older)
    weights.add_copy("embed_tokens", target.embedding)
    draft_vocab = weights.add_lm_head(head.shape, reduced=True)
    config = speculators_config(
        "dspark" if dspark else "dflash",
        "DSparkDraftModel" if dspark else "DFlashDraftModel",
        head.layer_config(nested_rope=True),
        block_size=head.block,
        mask_token_id=head.mask,
        aux_hidden_state_layer_ids=ids,
        draft_vocab_size=draft_vocab,
    )
    if not older:
        config["sample_from_anchor"] = dspark
    if window:
        config["transformer_layer_config"] |= SLIDING | {"sliding_window": window}
        config["sliding_window_non_causal"] = non_causal
        head.first_layer = lambda anchor, _: {"causal": not non_causal, "oldest": anchor - window}
    weights.save(config | (head.add_dspark_heads(draft_vocab) if dspark else {}))
    return head


def dspark(weights, target, block, **heads):
    """The head, and the keys that DeepSpec keeps at the top level and SpecForge nests."""
    ids = [0, 2, 3, target.layers - 2]
    head = DFlash(weights, target, [i + 1 for i in ids], block, anchor_predicts=True)
    weights.add_copy("embed_tokens", target.embedding)
    weights.add_copy("lm_head", target.lm_head)
    settings = {"target_layer_ids": ids, "mask_token_id": head.mask}
    return head, settings | head.add_dspark_heads(target.vocab, **heads)


def deepspec(weights, target, rank):
    head, settings = dspark(weights, target, block=7, rank=rank)
    weights.save(head.flat_config("Qwen3DSparkModel", nested_rope=True) | settings)
    return head


def dspark_specforge(weights, target):
    head, settings = dspark(weights, target, block=5, with_markov=False)
    weights.save(head.flat_config("DSparkDraftModel") | {"dflash_config": settings})
    return head


LAYOUTS = {
    "dflash-zlab": dflash_zlab,
    "dflash-default-ids": dflash_default_ids,
    "dflash-speculators": partial(speculators, dspark=False),
    "dspark-deepspec": partial(deepspec, rank=RANK),
    "dflash-deepspec": partial(deepspec, rank=0),
    "dspark-specforge": dspark_specforge,
    "dflash-zlab-sliding": partial(dflash_zlab, window=9),
    "dflash-speculators-sliding": partial(speculators, dspark=False, window=9),
    "dspark-speculators-sliding": partial(speculators, dspark=True, window=9, non_causal=True),
    "dspark-speculators-older": partial(speculators, dspark=True, older=True),
    "dspark-speculators": partial(speculators, dspark=True),
}
