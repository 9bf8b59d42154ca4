"""Runs a decoder on transformers' own modules, with our attention in their interface."""
