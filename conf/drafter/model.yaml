kind: model
name: null
tokens: auto
