"""From a conversation to the text that a model's chat template makes of it."""
