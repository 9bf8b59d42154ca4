kind: eagle
name: null
tokens: auto
top_k: 1  # The children of a node in a [tree of drafts](speculation.md#trees)
depth: auto  # The levels of that tree
suffix: false  # Adds suffix lookup to a draft model or head
