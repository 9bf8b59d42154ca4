import pytest
import torch
from transformers import AutoConfig

from batchspec import BatchspecError
from batchspec.cache.store import scratch_cache
from batchspec.layers.batch import Batch
from batchspec.layers.linear.fp8 import Fp8Format
from batchspec.models.config import spec_of
from batchspec.models.protocol import forward
from gemma4 import DENSE, SPARSE, make_gemma4
from greedy import assert_greedy_equals_transformers
from harness import decoder_of
from tiny_models import DEVICE, make_tokenizer

TOKENS = torch.arange(45) * 37 % 250 + 3


def logits(decoder):
    batch = Batch.of_texts(TOKENS.to(DEVICE), torch.tensor([len(TOKENS)], device=DEVICE))
    cache = scratch_cache(decoder.states, 1, 3, decoder.device)
    return decoder.logits(forward(decoder, batch, cache)).float().cpu()


def test_greedy_output_equals_transformers(tmp_path):
    make_gemma4(**SPARSE, tie_word_embeddings=False).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    assert_greedy_equals_transformers(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        DENSE,
        SPARSE | {"head_dim": 256, "global_head_dim": 512},
        {"attention_k_eq_v": False, "attention_bias": True, "final_logit_softcapping": None},
        {"family": "gemma4_unified_text"},
    ],
    ids=["dense", "sparse, with the published heads", "values of their own", "unified"],
)
def test_logits_equal_transformers(settings):
    model = make_gemma4(**settings)
    with torch.no_grad():
        expected = model(TOKENS[None]).logits[0]
    torch.testing.assert_close(logits(decoder_of(model)), expected, atol=2e-3, rtol=0)


def test_fp8_weights_and_cache_stay_close():
    model = make_gemma4(**SPARSE)
    for name, weight in model.named_parameters():
        if "q_norm" in name:  # Unscaled scores would make a random model's attention a lottery.
            weight.data *= 0.2
    exact = logits(decoder_of(model))
    rounded = logits(decoder_of(model, torch.bfloat16, fp8=Fp8Format(), fp8_cache=True))
    assert 0 < ((rounded - exact).std(1) / exact.std(1)).median() < 0.3


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"hidden_size_per_layer_input": 256}, "E2B and E4B"),
        ({"num_kv_shared_layers": 1}, "num_kv_shared_layers=1"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"global_head_dim": 384}, "head_dim=384"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(settings, named):
    with pytest.raises(BatchspecError, match=named):
        spec_of(AutoConfig.for_model("gemma4", text_config=DENSE | settings), "gemma")
