"""From a checkpoint to a model: its family, its precision, its weights and its forward pass."""
