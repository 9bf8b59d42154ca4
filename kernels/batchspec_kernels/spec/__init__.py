"""Speculative decoding: proposing, selecting and verifying drafts."""
