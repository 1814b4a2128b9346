"""Writing TensorRT's timing cache. TensorRT-RTX has none, so sets of bytes stand in."""

from types import SimpleNamespace

from planforge.backends.tensorrt.builder import keep_timings


class Timings(set):
    def combine(self, other, ignore_mismatch):
        self.update(other)

    def serialize(self):
        return bytes(sorted(self))


def config(timings):
    return SimpleNamespace(get_timing_cache=lambda: timings, create_timing_cache=Timings)


def test_builds_that_overlap_keep_each_others_timings(tmp_path):
    for timings in (b"ab", b"ac"):
        keep_timings(config(Timings(timings)), tmp_path / "cache")
    assert (tmp_path / "cache").read_bytes() == b"abc"


def test_a_file_that_tensorrt_rejects_is_not_offered_again(tmp_path):
    (tmp_path / "cache").write_bytes(b"of another device")
    keep_timings(config(None), tmp_path / "cache")
    assert not (tmp_path / "cache").exists()
