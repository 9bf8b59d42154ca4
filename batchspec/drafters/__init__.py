"""Drafters propose tokens for the target to verify. One protocol, one file a drafter."""
