"""`drafter=learn`: a job trains a head on its own text, between steps, and switches to it."""
