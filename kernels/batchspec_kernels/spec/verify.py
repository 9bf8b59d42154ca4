"""Verifies a draft tree: from the root, it follows the child that holds the sampled token."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _verify(
    samples_ptr,
    sample_starts_ptr,
    node_counts_ptr,
    roots_ptr,
    tokens_ptr,
    ancestors_ptr,
    emitted_ptr,
    counts_ptr,
    paths_ptr,
    MAX_DRAFTS: tl.constexpr,
):
    request = tl.program_id(0)
    nodes = tl.load(node_counts_ptr + request).to(tl.int32)
    if nodes > 0:
        samples_ptr += tl.load(sample_starts_ptr + request)
        first_draft = tl.load(roots_ptr + request) + 1
        emitted_ptr += request * (MAX_DRAFTS + 1)
        sampled = tl.load(samples_ptr)
        path = tl.zeros((), tl.int64)  # the ancestor mask of the node reached
        depth = tl.zeros((), tl.int32)
        for draft in range(nodes - 1):  # parents precede children, so one pass finds the path
            ancestors = tl.load(ancestors_ptr + first_draft + draft)
            is_child = ancestors == path | (tl.full((), 1, tl.int64) << draft)
            if is_child & (tl.load(tokens_ptr + first_draft + draft) == sampled):
                tl.store(emitted_ptr + depth, sampled)
                tl.store(paths_ptr + request * (MAX_DRAFTS + 1) + depth, draft)
                sampled = tl.load(samples_ptr + 1 + draft)
                path = ancestors
                depth += 1
        tl.store(emitted_ptr + depth, sampled)
        tl.store(counts_ptr + request, depth + 1)


def verify(
    samples: Tensor,  # [nodes] the target's token after a request's root, then after each draft
    sample_starts: Tensor,  # [requests] the root's index in `samples`
    node_counts: Tensor,  # [requests] 1 + drafts, or 0 where the request samples nothing
    roots: Tensor,  # [requests] the root's index in the flat batch; its drafts follow it
    tokens: Tensor,  # [tokens] the flat batch
    ancestors: Tensor,  # [tokens]
    max_drafts: int,  # no request has more drafts
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the emitted tokens [requests, max_drafts + 1], their counts, and the accepted paths.

    The paths are [requests, max_drafts + 1]. A path lists the accepted drafts, which are one fewer
    than the tokens emitted.
    """
    emitted, counts, paths = _outputs(roots, max_drafts)
    _verify[(len(roots),)](
        samples,
        sample_starts,
        node_counts,
        roots,
        tokens,
        ancestors,
        emitted,
        counts,
        paths,
        max_drafts,
        num_warps=1,
    )
    return emitted, counts, paths


def verify_ref(
    samples: Tensor,
    sample_starts: Tensor,
    node_counts: Tensor,
    roots: Tensor,
    tokens: Tensor,
    ancestors: Tensor,
    max_drafts: int,
) -> tuple[Tensor, Tensor, Tensor]:
    emitted, counts, paths = _outputs(roots, max_drafts)
    requests = torch.stack([sample_starts, node_counts, roots], dim=1).tolist()
    for request, (start, nodes, root) in enumerate(requests):
        if nodes == 0:
            continue
        sampled = samples[start : start + nodes].tolist()
        drafts = slice(root + 1, root + nodes)
        pairs = zip(tokens[drafts].tolist(), ancestors[drafts].tolist(), strict=True)
        run, path = [sampled[0]], 0
        for draft, (token, mask) in enumerate(pairs):
            if mask == path | 1 << draft and token == run[-1]:
                paths[request, len(run) - 1] = draft
                run.append(sampled[1 + draft])
                path = mask
        emitted[request, : len(run)] = torch.tensor(run)
        counts[request] = len(run)
    return emitted, counts, paths


def _outputs(roots: Tensor, max_drafts: int) -> tuple[Tensor, Tensor, Tensor]:
    emitted, paths = roots.new_zeros(2, len(roots), max_drafts + 1)
    return emitted, torch.zeros_like(roots), paths
