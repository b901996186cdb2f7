"""`extend` of arrays that lie on disk in chunks."""

import contextlib

import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay._stateful import bulk, chunked

IMAGES = np.random.default_rng(0).integers(256, size=(230, 4, 4), dtype=np.uint8)


class Counted:
    """It counts how often each row of chunks is touched."""

    def __init__(self, rows):
        self.shape, self.dtype, self.chunks = IMAGES.shape, IMAGES.dtype, (rows, 2, 2)
        self.touched = np.zeros(-(-len(IMAGES) // rows), int)

    def __getitem__(self, rows):
        self.touched[np.unique(np.arange(len(IMAGES))[rows] // self.chunks[0])] += 1
        return IMAGES[rows]


@pytest.mark.parametrize(("rows", "most"), [(3, 1), (16, 1), (50, 1), (100, 3), (999, 5)])
def test_a_chunk_is_read_once_or_else_it_warns(rows, most, monkeypatch):
    monkeypatch.setattr(bulk, "BLOCK_BYTES", 16 * 16)
    monkeypatch.setattr(chunked, "MOST_BYTES", 50 * 16)
    replay, array = jxr.Stateful(jxr.Buffer(230), {"image": IMAGES[0]}), Counted(rows)
    advice = pytest.warns(UserWarning, match=r"step\['image'\].*chunks=\(1, 4, 4\)")
    with advice if most > 1 else contextlib.nullcontext():
        replay.extend({"image": array})
    assert np.array_equal(replay.contents()[0]["image"], IMAGES)
    assert 1 <= array.touched.min() <= array.touched.max() <= most


def test_hdf5_in_chunks_and_with_records(tmp_path):
    file = pytest.importorskip("h5py").File(tmp_path / "data.h5", "w")
    replay = jxr.Stateful(jxr.Buffer(230), {"image": IMAGES[0]})
    replay.extend(
        {"image": file.create_dataset("a", data=IMAGES, chunks=(70, 2, 1), compression=1)}
    )
    assert np.array_equal(replay.contents()[0]["image"], IMAGES)
    with pytest.raises(TypeError, match=r"step\['image'\]"):
        replay.extend({"image": file.create_dataset("b", (9,), [("x", "f4"), ("y", "i4")])})
