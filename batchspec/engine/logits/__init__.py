"""Logits processors and logprobs: penalties, biases and grammar masks."""
