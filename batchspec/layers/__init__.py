"""The layers that models are made of. A layer owns its weights and never any state."""
