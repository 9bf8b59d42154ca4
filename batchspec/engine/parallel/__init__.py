"""One model on several GPUs of a node.

Rank 0 is the user's process, and alone schedules, drafts and samples. It starts a follower process
for each other rank, which holds a slice of the weights and the cache and runs the stages that
rank 0 announces. `layers/split.py` says how a layer is divided.
"""
