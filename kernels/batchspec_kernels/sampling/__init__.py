"""Sampling, logits processors and logprobs."""
