"""From a drafter's options to the drafter."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module

from transformers import PreTrainedTokenizerBase

from batchspec.core.options import DrafterOptions
from batchspec.drafters import mtp, suffix
from batchspec.drafters.combined import CombinedDrafter
from batchspec.drafters.protocol import Builder, Drafter, DrafterConfig
from batchspec.models.protocol import Model
from batchspec.models.spec import ModelSpec


def resolve_auto(options: DrafterOptions, target: ModelSpec) -> DrafterOptions:
    if options.kind != "auto":
        return options
    return replace(options, kind="mtp" if mtp.has_head(target) else "suffix")


def layers_read(
    options: DrafterOptions, target: ModelSpec, tokenizer: PreTrainedTokenizerBase
) -> frozenset[int]:
    """The target's layers whose KV the drafter reads. Its module says so, if there are any."""
    if (kind := resolve_auto(options, target).kind) == "none":
        return frozenset()
    read = getattr(import_module(f"batchspec.drafters.{kind}"), "layers_read", lambda _: ())
    return frozenset(read(DrafterConfig(options, target, tokenizer)))


def prepare_drafter(
    options: DrafterOptions, target: ModelSpec, tokenizer: PreTrainedTokenizerBase
) -> Callable[[Model], Drafter | None]:
    """Refuses a wrong drafter now, before anything is loaded or freed. The result builds it."""
    options = resolve_auto(options, target)
    if options.kind == "none":
        return lambda _: None
    setup = DrafterConfig(options, target, tokenizer)
    # The kind is the name of a file in conf/drafter: the options have checked that.
    build: Builder = import_module(f"batchspec.drafters.{options.kind}").prepare(setup)
    if not options.suffix:
        return build
    lookup = suffix.prepare(setup)
    return lambda model: CombinedDrafter(build(model), lookup(model))
