"""Splits a completion into its reasoning, its answer and its tool calls."""
