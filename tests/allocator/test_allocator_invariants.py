"""What must hold after any sequence of requests, checked from the snapshot alone."""

from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st
from request_scripts import CAPACITIES, MIB, SCRIPTS, SETTINGS, perform

from dryfit.trace import Recorder

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@quick
@given(SETTINGS, CAPACITIES, SCRIPTS)
def test_blocks_never_overlap_and_lie_in_reserved_memory_of_their_stream(conf, capacity, script):
    recorder = Recorder(conf, capacity)
    perform(script, recorder)
    pages, blocks = {}, {}
    for event in recorder.snapshot({}, {})["device_traces"][0]:
        start, action = event["addr"], event["action"]
        end = start + event.get("block_size", event["size"])
        touched = range(start // (2 * MIB), -(-end // (2 * MIB)))
        clashes = [other for other, stop in blocks.items() if other < end and start < stop]
        if action in ("segment_alloc", "segment_map"):
            assert not any(page in pages for page in touched)
            pages |= dict.fromkeys(touched, event["stream"])
        elif action in ("segment_free", "segment_unmap"):
            assert not clashes
            assert all(pages.pop(page) == event["stream"] for page in touched)
        elif action == "alloc":
            assert not clashes and start % 512 == 0 and event["block_size"] >= event["size"]
            assert all(pages[page] == event["stream"] for page in touched)
            blocks[start] = end
        elif action == "free_completed":
            del blocks[start]
    assert len(pages) * 2 * MIB == recorder.reserved_bytes


@quick
@given(SETTINGS, CAPACITIES, SCRIPTS)
def test_segments_statistics_and_summary_agree(conf, capacity, script):
    recorder = Recorder(conf, capacity)
    perform(script, recorder)
    snapshot, stats = recorder.snapshot({}, {}), recorder.memory_stats()
    segments, summary = snapshot["segments"], snapshot["summary"]
    for segment in segments:
        assert sum(block["size"] for block in segment["blocks"]) == segment["total_size"]
        assert all(a["address"] + a["size"] == b["address"] for a, b in pairwise(segment["blocks"]))
    for name, key in (("allocated", "allocated_size"), ("active", "active_size"), ("reserved", "total_size")):
        assert stats[f"{name}_bytes"]["all"]["peak"] == summary[f"peak_{name}_bytes"]
        for pool in ("small", "large"):
            in_pool = sum(segment[key] for segment in segments if segment["segment_type"] == pool)
            assert stats[f"{name}_bytes"][f"{pool}_pool"]["current"] == in_pool
    # Equal counts mean that the allocator left no two free neighbours unmerged.
    split = [segment for segment in segments if segment["active_size"] and not segment["is_expandable"]]
    gaps = sum(block["state"] == "inactive" for segment in split for block in segment["blocks"])
    assert stats["inactive_split"]["all"]["current"] == gaps
    peaks = [summary[f"peak_{name}_bytes"] for name in ("requested", "allocated", "active", "reserved")]
    assert peaks == sorted(peaks)
    assert sum(summary["at_peak"].values()) == summary["peak_allocated_bytes"]


@quick
@given(SETTINGS, CAPACITIES, SCRIPTS)
def test_everything_goes_back_to_the_driver_in_the_end(conf, capacity, script):
    recorder = Recorder(conf, capacity)
    for allocation in perform(script, recorder):
        recorder.free(allocation)
    recorder.empty_cache()
    assert (recorder.allocated_bytes, recorder.reserved_bytes) == (0, 0)


@quick
@given(SETTINGS, st.integers(40, 400), SCRIPTS)
def test_a_run_overruns_exactly_when_a_real_device_would_raise(conf, mebibytes, script):
    going_on, raising = Recorder(conf, mebibytes * MIB), Recorder(conf, mebibytes * MIB, raise_on_oom=True)
    perform(script, going_on)
    perform(script, raising)
    stats = raising.memory_stats()
    assert (going_on.overrun_bytes > 0) == (stats["num_ooms"] > 0)
    assert stats["reserved_bytes"]["all"]["peak"] <= mebibytes * MIB
