"""Small cases whose answers follow from PyTorch's CUDACachingAllocator.cpp."""

import pytest

from dryfit.trace import OutOfMemory, Recorder, Tag

MIB = 1 << 20
TAG = Tag("aten.empty", (), "uint8", "", "other", ())
EXPANDABLE = "expandable_segments:True"


def take(recorder, mebibytes, stream=0):
    return recorder.allocate(int(mebibytes * MIB), stream, TAG, "other")


def cache(recorder, *sizes):
    for allocation in [take(recorder, size) for size in sizes]:
        recorder.free(allocation)


def reserved(recorder):
    return recorder.reserved_bytes / MIB


@pytest.mark.parametrize(
    ("nbytes", "block", "segment"),
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB - 512, 10 * MIB - 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (11 * MIB - 512, 11 * MIB - 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # a remainder of 1 MiB is not split off
    ],
)
def test_block_and_segment_sizes(nbytes, block, segment):
    recorder = Recorder("", None)
    recorder.allocate(nbytes, 0, TAG, "other")
    assert (recorder.allocated_bytes, recorder.reserved_bytes) == (block, segment)


def test_the_smallest_block_wins_and_among_equals_the_newest_segment():
    recorder = Recorder("", None)
    blocks = [take(recorder, size) for size in (30, 30, 60)]
    for block in blocks:
        recorder.free(block)
    assert take(recorder, 25).address == blocks[1].address


def test_blocks_merge_inside_a_segment_only():
    recorder = Recorder("", None)
    cache(recorder, 5, 5, 5, 30)
    take(recorder, 20)
    assert reserved(recorder) == 50
    take(recorder, 40)
    assert reserved(recorder) == 90


def test_a_stream_cannot_use_anothers_cache():
    recorder = Recorder("", None)
    cache(recorder, 30)
    take(recorder, 30, stream=1)
    assert reserved(recorder) == 60


def test_a_block_waits_for_every_stream_that_used_it():
    recorder = Recorder("", None)
    block = take(recorder, 30)
    for stream in (0, 1, 2):
        recorder.record_stream(block, stream)
    early = recorder.now
    recorder.free(block)
    recorder.complete(2)
    recorder.complete(1, before=early)
    assert take(recorder, 30).address != block.address
    recorder.complete(1, before=recorder.now)
    assert take(recorder, 30).address == block.address


def test_empty_cache_keeps_a_segment_that_is_partly_used():
    recorder = Recorder("", None)
    take(recorder, 2)
    cache(recorder, 5, 30, 0.5)
    recorder.empty_cache()
    assert reserved(recorder) == 20


def test_a_full_device_waits_for_streams_and_flushes_before_failing():
    recorder = Recorder("", 100 * MIB, raise_on_oom=True)
    block = take(recorder, 60)
    recorder.record_stream(block, 1)
    recorder.free(block)
    take(recorder, 80)
    assert reserved(recorder) == 80
    with pytest.raises(OutOfMemory, match=r"Tried to allocate 30.00 MiB.*20.00 MiB is free"):
        take(recorder, 30)
    stats = recorder.memory_stats()
    assert (stats["num_alloc_retries"], stats["num_ooms"]) == (2, 1)


def test_expandable_segments_map_pages_and_join_what_was_freed():
    recorder = Recorder(EXPANDABLE, None)
    cache(recorder, 30, 30, 0.5)
    assert reserved(recorder) == 60 + 2
    take(recorder, 70)
    assert reserved(recorder) == 80 + 2


def test_expandable_segments_fill_a_hole_before_the_growing_end():
    recorder = Recorder(EXPANDABLE, None)
    hole, _ = take(recorder, 30), take(recorder, 5)
    recorder.free(hole)
    assert take(recorder, 4).address == hole.address


def test_a_flush_unmaps_whole_pages_and_they_are_mapped_again_first():
    recorder = Recorder(EXPANDABLE, None)
    _, middle, _ = take(recorder, 10), take(recorder, 65), take(recorder, 5)
    recorder.free(middle)
    recorder.empty_cache()
    assert reserved(recorder) == 40
    assert take(recorder, 25).address == middle.address
    assert reserved(recorder) == 60


def test_max_split_size_keeps_oversize_blocks_for_their_like():
    recorder = Recorder("max_split_size_mb:64", None)
    cache(recorder, 100)
    take(recorder, 30)
    take(recorder, 80)
    assert reserved(recorder) == 210
    assert take(recorder, 82).size == 100 * MIB


def test_max_non_split_rounding_widens_the_match():
    recorder = Recorder("max_split_size_mb:64,max_non_split_rounding_mb:40", None)
    cache(recorder, 100)
    assert take(recorder, 70).size == 100 * MIB


def test_a_full_device_first_releases_just_one_oversize_block():
    recorder = Recorder("max_split_size_mb:64", 340 * MIB)
    cache(recorder, 100, 200, 20)
    take(recorder, 40)
    assert reserved(recorder) == 260
    assert recorder.memory_stats()["num_alloc_retries"] == 0


@pytest.mark.parametrize(("fraction", "left"), [(0.5, 200), (1.0, 300)])
def test_garbage_collection_takes_the_oldest_and_needs_a_memory_fraction(fraction, left):
    recorder = Recorder("garbage_collection_threshold:0.3", 1000 * MIB)
    recorder.set_memory_fraction(fraction)
    old = take(recorder, 100)
    young = take(recorder, 60)
    recorder.free(old)
    cache(recorder, 100)
    recorder.free(young)
    cache(recorder, 60)
    take(recorder, 140)
    assert reserved(recorder) == left


def test_a_memory_fraction_is_a_share_of_the_whole_device():
    recorder = Recorder("per_process_memory_fraction:0.5", 180 * MIB, raise_on_oom=True, device_bytes=200 * MIB)
    take(recorder, 100)
    with pytest.raises(OutOfMemory):
        take(recorder, 0.1)


@pytest.mark.parametrize(
    ("conf", "peak"), [("", 8 + 16), ("pinned_max_round_threshold_mb:1", 9 + 5), ("pinned_max_cached_size_mb:2", 9)]
)
def test_pinned_memory_is_rounded_and_cached(conf, peak):
    recorder = Recorder(conf, None)
    for size in (5, 5, 9):
        recorder.free_host(recorder.allocate_host(size * MIB, True, TAG, "input"))
    assert recorder.snapshot({}, {})["summary"]["host_peak_bytes"] == peak * MIB
