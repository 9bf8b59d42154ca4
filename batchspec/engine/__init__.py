"""The continuous-batching engine. It sees token ids, never text.

Host: `request`, `pages`, `scheduler`, `budget`, joined by `loop`.
Device: `runner`, which steps `rows`, `selection`, `layout`, `target` and `verifier` under
`graphs`.
"""
