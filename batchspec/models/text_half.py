"""The text half of an image checkpoint: the decoder that its config and tensor names wrap."""

import re
from collections.abc import Iterable, Iterator

from torch import Tensor
from transformers import PreTrainedConfig

# Publishers put the wrapper's name for its decoder before `model.`, after it, or in its place.
_NESTED = re.compile(r"(model\.)?(language_model|text_model)\.(model\.)?")
_DECODER = ("model.layers.", "model.embed_tokens.", "model.norm.", "lm_head.")


def is_image_model(config: PreTrainedConfig) -> bool:
    """Tells whether the config is of a model that writes text with a decoder, given any images."""
    text = config.get_text_config()
    if text is config or config.is_encoder_decoder or text.is_encoder_decoder:
        return False
    if getattr(text, "use_bidirectional_attention", None) is True:  # PaliGemma's prompt is.
        return False

    # It takes seconds to import.
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    kind = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    return kind is not None and kind in (config.architectures or [kind])


def text_tensors(
    config: PreTrainedConfig, tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Names the decoder's tensors as a text model does, and leaves out the wrapper's others.

    Text-only copies often keep the nested names, so those are translated under any config.
    """
    wrapped = config.get_text_config() is not config
    for name, tensor in tensors:
        if nested := _NESTED.match(name):
            rest = name[nested.end() :]
            yield (rest if rest.startswith("lm_head.") else f"model.{rest}"), tensor
        elif not wrapped or name.startswith(_DECODER):
            yield name, tensor
