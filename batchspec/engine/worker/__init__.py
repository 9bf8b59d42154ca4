"""The device's half of a step: draft, lay out, forward, verify and commit."""
