"""The warpgroup that claims tasks, and brings their keys and values into shared memory.

It copies with cp.async rather than TMA, which cannot leave out the unwritten end of a page.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from batchspec_kernels.attention.fp8_kv import unpack
from batchspec_kernels.attention.hopper.pipeline import WORD, entry_of, key_range, signal, wait_free

_STAGED = gl.constexpr(4)  # This many FP8 blocks wait in shared memory to be widened.


@gluon.constexpr_function
def _copy_layout(columns):
    """Each warp takes one page, and each thread 16 bytes of several neighbouring keys."""
    across = columns // 8
    return gl.BlockedLayout([across // 2, 8], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def _pages(pages_ptr, start, end, S):
    """Returns [pages of a block], each in the warp that copies it."""
    BY_WARP: gl.constexpr = _copy_layout(S.DIM // S.PACK)
    ROWS: gl.constexpr = gl.BlockedLayout(
        [1, BY_WARP.size_per_thread[0], 1],
        [1, BY_WARP.threads_per_warp[0], BY_WARP.threads_per_warp[1]],
        [4, 1, 1],
        [2, 1, 0],
    )
    nth = gl.arange(0, S.KEYS // S.PAGE, gl.SliceLayout(1, gl.SliceLayout(2, ROWS)))
    return gl.load(pages_ptr + start // S.PAGE + nth, start + nth * S.PAGE < end, 0)


@gluon.jit
def _copy_block(keys_ptr, values_ptr, pages, written, keys, values, S):
    """Starts to copy a block's first `written` keys and values, and zeros in place of the rest."""
    WIDTH: gl.constexpr = S.DIM // S.PACK
    LAYOUT: gl.constexpr = _copy_layout(WIDTH)
    at = (pages.to(gl.int64) * S.PAGE_STRIDE)[:, None].broadcast_to(pages.shape[0], S.PAGE)
    at = gl.convert_layout(at.reshape(S.KEYS), gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    key = gl.arange(0, S.KEYS, gl.SliceLayout(1, LAYOUT))[:, None]
    element = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    at, in_page = gl.multiple_of(at, 8)[:, None], key % S.PAGE * WIDTH + element
    async_copy.async_copy_global_to_shared(keys, keys_ptr + at + in_page, key < written)
    async_copy.async_copy_global_to_shared(values, values_ptr + at + in_page, key < written)


@gluon.jit
def _widen(staged_keys, staged_values, keys, values, S):
    """Turns an FP8 block into float16. Keys get their even dimensions first, as in fp8_kv.py."""
    HALF: gl.constexpr = S.DIM // 2
    even, odd = unpack(staged_keys.load(_copy_layout(HALF)))
    keys.slice(0, HALF, 1).store(even)
    keys.slice(HALF, HALF, 1).store(odd)
    even, odd = unpack(staged_values.load(_copy_layout(HALF)))
    values.slice(0, HALF, 1).store(even)
    values.slice(HALF, HALF, 1).store(odd)


@gluon.jit
def _announce(task, tasks, task_ring, nth):
    slot = wait_free(task_ring, nth)
    tasks.index(slot).store(gl.full([1], task, gl.int32, WORD))
    signal(task_ring.full, slot)


@gluon.jit
def produce(work, counter_ptr, cache, smem, S):
    keys_ptr, values_ptr, table_ptr, table_stride = cache
    keys, values, ring, tasks, task_ring = smem
    if S.PACK == 2:
        SHAPE: gl.constexpr = [_STAGED, S.KEYS, S.DIM // 2]
        PLAIN: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 1, [1, 0])
        staged_keys = gl.allocate_shared_memory(gl.int16, SHAPE, PLAIN)
        staged_values = gl.allocate_shared_memory(gl.int16, SHAPE, PLAIN)
    task, announced, blocks = gl.program_id(0), 0, 0
    while task < work.tasks:
        entry_ptr = entry_of(work, task, S)
        begin, end = key_range(work, entry_ptr, S)
        pages_ptr = table_ptr + gl.load(entry_ptr).to(gl.int64) * table_stride
        head_at = task % S.KV_HEADS * (S.PAGE * S.DIM // S.PACK)
        head = (keys_ptr + head_at, values_ptr + head_at)
        ahead = _pages(pages_ptr, begin, end, S)
        if S.PACK == 1:
            for start in range(begin, end, S.KEYS):
                pages, ahead = ahead, _pages(pages_ptr, start + S.KEYS, end, S)
                slot = wait_free(ring, blocks)
                _copy_block(*head, pages, end - start, keys.index(slot), values.index(slot), S)
                async_copy.mbarrier_arrive(ring.full.index(slot), increment_count=False)
                blocks += 1
        else:
            count = gl.cdiv(end - begin, S.KEYS)
            for nth in range(count + _STAGED - 1):
                start, to = begin + nth * S.KEYS, nth % _STAGED
                if start < end:
                    pages, ahead = ahead, _pages(pages_ptr, start + S.KEYS, end, S)
                    staged = (staged_keys.index(to), staged_values.index(to))
                    _copy_block(*head, pages, end - start, *staged, S)
                async_copy.commit_group()
                if nth >= _STAGED - 1:
                    async_copy.wait_group(_STAGED - 1)
                    oldest, slot = (nth + 1) % _STAGED, wait_free(ring, blocks)
                    arrived = (staged_keys.index(oldest), staged_values.index(oldest))
                    _widen(*arrived, keys.index(slot), values.index(slot), S)
                    signal(ring.full, slot)
                    blocks += 1
        ticket = gl.atomic_add(counter_ptr, 1, sem="relaxed")
        # One claim follows each task. The last claim resets the counter for the next layer.
        gl.store(counter_ptr, 0, ticket == work.tasks - 1)
        task = gl.num_programs(0) + ticket
        _announce(task, tasks, task_ring, announced)
        announced += 1
    async_copy.commit_group()
    async_copy.wait_group(0)
