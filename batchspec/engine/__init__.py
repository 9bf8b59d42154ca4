"""The continuous-batching engine.

`loop` joins the host's half of a step, in `schedule`, to the device's half, in `worker`. Those see
token ids and never text. `generation` turns prompts into their requests, and those into text.
"""
