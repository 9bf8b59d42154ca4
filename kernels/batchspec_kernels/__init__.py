"""Triton kernels, each beside a plain PyTorch reference of the same signature.

The references are the CPU path and the kernels' test oracle. This package is internal to batchspec.
"""

from batchspec_kernels import batch
from batchspec_kernels.attention import compact, paged, plan, reference, rope
from batchspec_kernels.gemm import activation, bias, fp8, grouped, moe, norm, w4a16, w4a16_moe
from batchspec_kernels.recurrent import delta
from batchspec_kernels.sampling import logprobs, masks, penalties, sample, softcap
from batchspec_kernels.spec import ngrams, rank, select, verify


class Kernels:
    """The table of operations. A type checker sees each one's real signature."""

    add_rms_norm = staticmethod(norm.add_rms_norm)
    add_bias = staticmethod(bias.add_bias)
    act_and_mul = staticmethod(activation.act_and_mul)
    quantize_rows = staticmethod(fp8.quantize_rows)
    quantize_norm = staticmethod(norm.quantize_norm)
    scaled_matmul = staticmethod(fp8.scaled_matmul)
    route_tokens = staticmethod(moe.route_tokens)
    expert_matmul = staticmethod(grouped.expert_matmul)
    sum_experts = staticmethod(moe.sum_experts)
    w4a16_matmul = staticmethod(w4a16.w4a16_matmul)
    w4a16_expert_matmul = staticmethod(w4a16_moe.w4a16_expert_matmul)
    rope_and_store = staticmethod(rope.rope_and_store)
    place_segments = staticmethod(batch.place_segments)
    fill_batch = staticmethod(batch.fill_batch)
    advance_requests = staticmethod(batch.advance_requests)
    plan_attention = staticmethod(plan.plan_attention)
    paged_attention = staticmethod(paged.paged_attention)
    gated_delta_rule = staticmethod(delta.gated_delta_rule)
    softcap_logits = staticmethod(softcap.softcap_logits)
    top_logprobs = staticmethod(logprobs.top_logprobs)
    mask_logits = staticmethod(masks.mask_logits)
    penalize = staticmethod(penalties.penalize)
    sample = staticmethod(sample.sample)
    rank_drafts = staticmethod(rank.rank_drafts)
    select_drafts = staticmethod(select.select_drafts)
    tally_drafts = staticmethod(select.tally_drafts)
    verify = staticmethod(verify.verify)
    compact_paths = staticmethod(compact.compact_paths)
    record_ngrams = staticmethod(ngrams.record_ngrams)
    continue_ngrams = staticmethod(ngrams.continue_ngrams)


class ReferenceKernels(Kernels):
    """It overrides every operation, so a type checker compares each pair of signatures too."""

    add_rms_norm = staticmethod(norm.add_rms_norm_ref)
    add_bias = staticmethod(bias.add_bias_ref)
    act_and_mul = staticmethod(activation.act_and_mul_ref)
    quantize_rows = staticmethod(fp8.quantize_rows_ref)
    quantize_norm = staticmethod(norm.quantize_norm_ref)
    scaled_matmul = staticmethod(fp8.scaled_matmul_ref)
    route_tokens = staticmethod(moe.route_tokens_ref)
    expert_matmul = staticmethod(grouped.expert_matmul_ref)
    sum_experts = staticmethod(moe.sum_experts_ref)
    w4a16_matmul = staticmethod(w4a16.w4a16_matmul_ref)
    w4a16_expert_matmul = staticmethod(w4a16_moe.w4a16_expert_matmul_ref)
    rope_and_store = staticmethod(rope.rope_and_store_ref)
    place_segments = staticmethod(batch.place_segments_ref)
    fill_batch = staticmethod(batch.fill_batch_ref)
    advance_requests = staticmethod(batch.advance_requests_ref)
    plan_attention = staticmethod(plan.plan_attention_ref)
    paged_attention = staticmethod(reference.paged_attention_ref)
    gated_delta_rule = staticmethod(delta.gated_delta_rule_ref)
    softcap_logits = staticmethod(softcap.softcap_logits_ref)
    top_logprobs = staticmethod(logprobs.top_logprobs_ref)
    mask_logits = staticmethod(masks.mask_logits_ref)
    penalize = staticmethod(penalties.penalize_ref)
    sample = staticmethod(sample.sample_ref)
    rank_drafts = staticmethod(rank.rank_drafts_ref)
    select_drafts = staticmethod(select.select_drafts_ref)
    tally_drafts = staticmethod(select.tally_drafts_ref)
    verify = staticmethod(verify.verify_ref)
    compact_paths = staticmethod(compact.compact_paths_ref)
    record_ngrams = staticmethod(ngrams.record_ngrams_ref)
    continue_ngrams = staticmethod(ngrams.continue_ngrams_ref)


TRITON, REFERENCE = Kernels(), ReferenceKernels()
