"""Matmuls in each weight format, and the norms and activations around them."""
