"""Finds the settings in a model's generation config that batchspec does not apply."""

from typing import Any

from batchspec.core.checkpoint import Checkpoint

# These keys change the text that transformers generates, unless they are null or have this value.
# The keys that only tune beam search, contrastive search or assisted decoding are left out.
_NEUTRAL: dict[str, Any] = {
    "do_sample": True,
    **dict.fromkeys(("num_beams", "num_return_sequences", "typical_p", "guidance_scale"), 1),
    "encoder_repetition_penalty": 1,
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), 0),  # Other engines read these two.
    "max_length": 20,  # Older releases of transformers saved this default.
    "token_healing": False,
    **dict.fromkeys(("max_new_tokens", "max_time", "stop_strings", "top_h", "dola_layers")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids")),
    **dict.fromkeys(("force_words_ids", "constraints", "exponential_decay_length_penalty")),
    "watermarking_config": None,
}
# These are applied from generation_config.json, but not from config.json.
_SAMPLING: dict[str, Any] = {"temperature": 1, "top_k": 50, "top_p": 1, "repetition_penalty": 1}


def unapplied_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Without generation_config.json, transformers reads such settings from config.json."""
    given, neutral = checkpoint.read_json("generation_config.json"), _NEUTRAL
    if not given:
        given, neutral = checkpoint.read_json("config.json"), _NEUTRAL | _SAMPLING
    return {
        name: value
        for name, value in given.items()
        if name in neutral and value not in (None, [], {}, neutral[name])
    }
