"""Paged attention, its work list, and the writes into the KV cache."""
