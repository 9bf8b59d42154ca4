kind: mtp
tokens: auto
