"""How far a head's drafts are from the target's samples."""

from collections.abc import Sequence

from torch import Tensor

from batchspec.training.teacher import TeacherBatch

_STEP_WEIGHT = 0.8  # a draft matters only if those before it were accepted
_DISTANCE_SHARE = 0.7
_COLDEST = 0.5  # colder distributions leave too little gradient


def draft_loss(
    logits: Sequence[Tensor],  # for each step, [rows, anchors, draft vocab]
    teacher: TeacherBatch,
    head: Tensor,  # the target's output layer, for the draft vocabulary
    temperature: float,  # the job's
    softcap: float | None = None,  # of the target's logits
) -> Tensor:
    """The distance between the two distributions as they are sampled, which is what acceptance
    loses; and cross-entropy, which still has a gradient where they do not overlap.
    """
    temperature = max(temperature, _COLDEST)
    labels = (teacher.states @ head.T).float()
    if softcap:
        labels = softcap * (labels / softcap).tanh()
    plain, tempered = labels.softmax(2), (labels / temperature).softmax(2)
    total, weight = labels.new_zeros(()), labels.new_zeros(())
    for step, ours in enumerate(map(Tensor.float, logits)):
        entropy = -(ours.log_softmax(2) * teacher.at(plain, step)).sum(2)
        distance = ((ours / temperature).softmax(2) - teacher.at(tempered, step)).abs().sum(2)
        weights = _STEP_WEIGHT**step * teacher.at(teacher.labelled, step)
        total += (entropy.lerp(distance, _DISTANCE_SHARE) * weights).sum()
        weight += weights.sum()
    return total / weight
