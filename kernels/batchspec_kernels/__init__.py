"""Triton kernels, each beside a plain PyTorch twin of the same signature.

The references are the CPU path and the kernels' test oracle. This package is internal to batchspec.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from batchspec_kernels import batch
from batchspec_kernels.attention import compact, paged, plan, rope
from batchspec_kernels.gemm import activation, fp8, moe, norm
from batchspec_kernels.sampling import logprobs, masks, penalties, sample
from batchspec_kernels.spec import ngrams, rank, select, verify


@dataclass(frozen=True)
class Kernels:
    """One implementation of every operation that has two."""

    add_rms_norm: Callable[..., Tensor]
    silu_mul: Callable[..., Tensor]
    quantize_rows: Callable[..., fp8.Quantized]
    quantize_norm: Callable[..., fp8.Quantized]
    scaled_matmul: Callable[..., None]
    route_tokens: Callable[..., moe.Routes]
    expert_matmul: Callable[..., None]
    sum_experts: Callable[..., Tensor]
    rope_and_store: Callable[..., None]
    place_segments: Callable[..., None]
    fill_batch: Callable[..., None]
    advance_requests: Callable[..., None]
    plan_attention: Callable[..., plan.AttentionPlan]
    paged_attention: Callable[..., Tensor]
    top_logprobs: Callable[..., Tensor]
    mask_logits: Callable[..., None]
    penalize: Callable[..., Tensor]
    sample: Callable[..., Tensor]
    rank_drafts: Callable[..., tuple[Tensor, Tensor]]
    select_drafts: Callable[..., None]
    tally_drafts: Callable[..., None]
    verify: Callable[..., tuple[Tensor, Tensor, Tensor]]
    compact_paths: Callable[..., None]
    record_ngrams: Callable[..., None]
    continue_ngrams: Callable[..., tuple[Tensor, Tensor]]


TRITON = Kernels(
    add_rms_norm=norm.add_rms_norm,
    silu_mul=activation.silu_mul,
    quantize_rows=fp8.quantize_rows,
    quantize_norm=norm.quantize_norm,
    scaled_matmul=fp8.scaled_matmul,
    route_tokens=moe.route_tokens,
    expert_matmul=moe.expert_matmul,
    sum_experts=moe.sum_experts,
    rope_and_store=rope.rope_and_store,
    place_segments=batch.place_segments,
    fill_batch=batch.fill_batch,
    advance_requests=batch.advance_requests,
    plan_attention=plan.plan_attention,
    paged_attention=paged.paged_attention,
    top_logprobs=logprobs.top_logprobs,
    mask_logits=masks.mask_logits,
    penalize=penalties.penalize,
    sample=sample.sample,
    rank_drafts=rank.rank_drafts,
    select_drafts=select.select_drafts,
    tally_drafts=select.tally_drafts,
    verify=verify.verify,
    compact_paths=compact.compact_paths,
    record_ngrams=ngrams.record_ngrams,
    continue_ngrams=ngrams.continue_ngrams,
)
REFERENCE = Kernels(
    add_rms_norm=norm.add_rms_norm_ref,
    silu_mul=activation.silu_mul_ref,
    quantize_rows=fp8.quantize_rows_ref,
    quantize_norm=norm.quantize_norm_ref,
    scaled_matmul=fp8.scaled_matmul_ref,
    route_tokens=moe.route_tokens_ref,
    expert_matmul=moe.expert_matmul_ref,
    sum_experts=moe.sum_experts_ref,
    rope_and_store=rope.rope_and_store_ref,
    place_segments=batch.place_segments_ref,
    fill_batch=batch.fill_batch_ref,
    advance_requests=batch.advance_requests_ref,
    plan_attention=plan.plan_attention_ref,
    paged_attention=paged.paged_attention_ref,
    top_logprobs=logprobs.top_logprobs_ref,
    mask_logits=masks.mask_logits_ref,
    penalize=penalties.penalize_ref,
    sample=sample.sample_ref,
    rank_drafts=rank.rank_drafts_ref,
    select_drafts=select.select_drafts_ref,
    tally_drafts=select.tally_drafts_ref,
    verify=verify.verify_ref,
    compact_paths=compact.compact_paths_ref,
    record_ngrams=ngrams.record_ngrams_ref,
    continue_ngrams=ngrams.continue_ngrams_ref,
)
