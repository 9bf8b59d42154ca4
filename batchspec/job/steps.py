"""Chooses what turns a job's rows into results: the engine itself, a recipe, or scoring."""

from datetime import datetime
from typing import TYPE_CHECKING, Any

from batchspec.job.job import Job
from batchspec.job.pipeline import Steps
from batchspec.job.recipe.generate import Prompter
from batchspec.job.recipe.runner import RecipeRunner
from batchspec.job.scoring import Scorer

if TYPE_CHECKING:  # These modules import torch.
    from batchspec.engine.generation import Generation
    from batchspec.models.spec import ModelSpec


def steps_of(
    job: Job, generation: "Generation[Any]", spec: "ModelSpec", now: datetime | None
) -> Steps:
    """`now` is the date that chat templates see."""
    if job.recipe:
        prompter = Prompter(job.config, job.checkpoint, spec, now)
        return RecipeRunner(job.recipe, prompter, generation).run
    if options := job.config.score:
        return Scorer(options, job.plan.schema, job.checkpoint.tokenizer(), generation).run
    return generation.run
