"""Drafting one level at a time, for chains and for EAGLE-2's dynamic trees."""
