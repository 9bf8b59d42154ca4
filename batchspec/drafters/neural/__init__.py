"""What the drafters that run a network share: their KV's upkeep, confidence, and draft models."""
