kind: learn
