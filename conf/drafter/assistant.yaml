kind: assistant
name: null
tokens: auto
top_k: 1
depth: auto
suffix: false
