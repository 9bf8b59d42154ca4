"""Drafters propose tokens for the target to verify. Each is one file with one protocol."""
