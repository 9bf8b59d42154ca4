"""Linear layers. Each format owns its tensors, its kernels and its batch-invariance probe."""
