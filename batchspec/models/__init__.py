"""Decoders: their files, their supported settings, their weights and their forward pass."""
