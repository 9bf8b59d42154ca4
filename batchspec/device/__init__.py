"""What running on a GPU takes: CUDA graphs, padded batch sizes and asynchronous copies."""
