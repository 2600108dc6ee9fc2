"""What must hold of an allocator after every call."""


def check_allocator(allocator):
    grids = allocator._chain
    live = {
        handle: (grid, page)
        for grid, handles in allocator._handles.items()
        for page, handle in enumerate(handles)
        if handle
    }
    pages = sorted((page * grid.page_bytes, grid.page_bytes) for grid, page in live.values())
    starts = [*(offset for offset, _ in pages), allocator.total_bytes]
    stops = [allocator.floor_bytes, *(offset + size for offset, size in pages)]
    borders = allocator._placer.borders
    assert all(map(int.__le__, stops, starts)), "pages overlap or are out of bounds"
    assert allocator.used_bytes == sum(size for _, size in pages), "used bytes are miscounted"
    assert all(allocator._find(each) == at for each, at in live.items()), "a handle is wrong"
    assert allocator._moved.keys() <= live.keys(), "a freed page counts as moved"
    assert len(pages) == sum(grid.unused.bits.count(0) for grid in grids), "a page has leaked"
    assert not any(grid.unused.bits[page] for grid, page in live.values()), "a live page is free"
    assert borders == sorted(borders), "the bands have left the chain's order"
    for grid in grids:
        for page in range(grid.start, grid.stop):
            assert grid.vacant.bits[page] == grid.is_clear(page), "a page has leaked or is shared"
            assert not (grid.immovable[page] and grid.unused.bits[page]), "a free page is immovable"
