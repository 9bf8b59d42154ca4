"""What the producer and the consumers share: their arguments, their rings and a task's keys."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.language import debug_barrier

from batchspec_kernels.attention.plan import (
    FIRST_KEY,
    FIRST_TOKEN,
    NUM_SPLITS,
    NUM_TOKENS,
    SPLIT_INDEX,
)

WORD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # Every thread holds the one value.


class Shapes(NamedTuple):
    """The compile-time constants."""

    Q_STRIDE: int
    HEAD_STRIDE: int
    PAGE_STRIDE: int
    KV_HEADS: int
    GROUP: int
    DIM: int
    PACK: int  # dimensions in an element of the cache: 2 for FP8
    SOFTCAP_SCALE: float
    KEYS: int
    SPLIT: int
    PAGE: int
    FIELDS: int
    STAGES: int  # blocks of keys and values in shared memory


class Work(NamedTuple):
    """The plan's list of tall tiles."""

    entries_ptr: Any
    resume_at_ptr: Any  # or None
    tasks: Any  # one for each entry and KV head


class Ring(NamedTuple):
    """Two barriers for each slot of a ring. The nth item to pass lies in slot n % slots."""

    full: Any
    free: Any


@gluon.jit
def make_ring(SLOTS: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr):
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=WRITERS)
        mbarrier.init(free.index(slot), count=READERS)
    return Ring(full, free)


@gluon.jit
def slot_of(ring, nth):
    return (nth.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _lap(ring, nth):
    return (nth.to(gl.uint32) // ring.full.shape[0]).to(gl.int32) & 1


@gluon.jit
def wait_free(ring, nth):
    """A new barrier counts as having ended the phase before its first, so lap 0 does not wait."""
    mbarrier.wait(ring.free.index(slot_of(ring, nth)), _lap(ring, nth) ^ 1)
    return slot_of(ring, nth)


@gluon.jit
def wait_full(ring, nth, wanted=True):
    mbarrier.wait(ring.full.index(slot_of(ring, nth)), _lap(ring, nth), wanted)
    return slot_of(ring, nth)


@gluon.jit
def signal(barriers, slot):
    """Arrives once, when every warp of this warpgroup is done with the slot."""
    debug_barrier()  # In a warp-specialized kernel, it holds only this warpgroup.
    mbarrier.arrive(barriers.index(slot))


@gluon.jit
def entry_of(work, task, S):
    return work.entries_ptr + task // S.KV_HEADS * (S.FIELDS + S.KV_HEADS)


@gluon.jit
def key_range(work, entry_ptr, S):
    """Returns the first key that a task reads, which begins a block, and the end of its keys."""
    split, splits = gl.load(entry_ptr + SPLIT_INDEX), gl.load(entry_ptr + NUM_SPLITS)
    shared = 0
    if work.resume_at_ptr is not None:
        shared = gl.load(work.resume_at_ptr + gl.load(entry_ptr + FIRST_TOKEN)).to(gl.int32)
    begin = (split + shared // S.SPLIT) * S.SPLIT
    end = gl.load(entry_ptr + FIRST_KEY) + gl.load(entry_ptr + NUM_TOKENS)
    end = gl.where(split + 1 < splits, gl.minimum(end, begin + S.SPLIT), end)
    return gl.maximum(begin, shared), end
