"""Random draft heads in each published layout, with plain, uncached forward passes.

Nothing here shares code with the engine. `LAYOUTS[name](folder, target)` writes a checkpoint for
the transformers model `target` (of at least eight layers) and returns its reference pass:

- `head.kind` is "eagle", "glide" or "dflash".
- `head.logits(context, path, drafts=None)` scores the token after `context + path` over the
  target's vocabulary, with -inf outside the drafter's. `context` ends with the root, which the
  target has sampled but not processed, and `path` holds the tokens drafted below the root.
"""

import zlib
from functools import partial

from . import dflash, eagle, glide
from .layers import Checkpoint, Target, on_cpu


@on_cpu
def make(name, layout, folder, target):
    return layout(Checkpoint(folder, seed=zlib.crc32(name.encode())), Target(target))


LAYOUTS = {
    name: partial(make, name, layout)
    for name, layout in (eagle.LAYOUTS | glide.LAYOUTS | dflash.LAYOUTS).items()
}
