import numpy as np

from surgery.merging.array_pool import ArrayPool

SHAPE = (512, 1024)


def test_memory_is_reused_only_after_its_last_view_is_gone():
    pool = ArrayPool()
    first = pool.allocate_array(SHAPE, np.float32)
    address, view = first.ctypes.data, first.reshape(-1).view(np.uint8)[5:].data
    del first
    second = pool.allocate_array(SHAPE, np.float32)
    assert not np.shares_memory(second, np.frombuffer(view, np.uint8))
    del view
    third = pool.allocate_array(SHAPE, np.float16)
    assert (third.ctypes.data, third.shape, third.dtype) == (address, SHAPE, np.float16)


def test_buffers_that_do_not_fit_are_freed():
    pool = ArrayPool()
    for row_count in (256, 512, 1024, 2048):
        pool.allocate_array((row_count, 1024), np.float32)
    assert [len(buffer) for buffer in (*pool._free, *pool._released)] == [2048 * 4096]
