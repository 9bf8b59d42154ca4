"""From a drafter's options to the drafter."""

from collections.abc import Callable

from transformers import PreTrainedTokenizerBase

from batchspec.drafters.combined import CombinedDrafter
from batchspec.drafters.load_head import prepare_head
from batchspec.drafters.load_model import prepare_model
from batchspec.drafters.protocol import Drafter
from batchspec.drafters.suffix import AUTO_WIDTH, SuffixDrafter
from batchspec.models.protocol import Model
from batchspec.models.spec import ModelSpec
from batchspec.options import DrafterOptions


def prepare_drafter(
    options: DrafterOptions, target: ModelSpec, tokenizer: PreTrainedTokenizerBase
) -> Callable[[Model], Drafter | None]:
    """Refuse a wrong drafter now, before anything is loaded or freed. The result builds it."""

    def lookup(on: Model) -> SuffixDrafter:
        width = AUTO_WIDTH if options.tokens == "auto" else int(options.tokens)
        return SuffixDrafter(width, on.kernels, on.device)

    if options.kind == "none":
        return lambda _: None
    if options.kind == "suffix":
        return lookup
    if options.kind == "model":
        learned = prepare_model(options, target, tokenizer)
    else:
        learned = prepare_head(options, target)
    return (lambda on: CombinedDrafter(learned(on), lookup(on))) if options.suffix else learned
