"""If `save` returns the checkpoint loads, and at no moment is there none."""

import dataclasses
import errno
import json
import os
import shutil
import signal
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
from support.history import assert_equal
from support.pairs import first_quick
from support.paths import FIXTURES, needs_orbax
from support.waiting import alarms

import jaxreplay as jxr
from jaxreplay._checkpoint import blocks, folder

SMALL = jxr.Buffer(1000, sampler=jxr.Prioritized())
STEP = {"x": np.zeros(8, np.float32)}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    steps = {"x": np.random.default_rng(0).random((1000, 8))}
    jxr.save(path, SMALL, SMALL.extend(SMALL.init(STEP), steps))
    return path


@pytest.fixture
def saved(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "copy"))


@pytest.mark.parametrize(
    ("changes", "example", "message"),
    [
        (
            {},
            {"x": np.zeros(8, np.float16)},
            r"step\['x'\] was float32\[8\] and is now float16\[8\]",
        ),
        ({}, {"x": np.zeros(9)}, r"is now float32\[9\]"),
        ({}, STEP | {"y": 0}, r"step\['y'\] was absent"),
        ({"starts": jxr.Starts(2)}, STEP, "stride was absent and is now 2"),
        ({"num_envs": 2}, STEP, "num_envs was None and is now 2"),
        ({"sampler": jxr.Uniform()}, STEP, "sampler was Prioritized and is now Uniform"),
        ({"sampler": jxr.Prioritized(0.7)}, STEP, "alpha was 0.6 and is now 0.7"),
    ],
)
def test_a_mismatch_is_named(saved, changes, example, message):
    with pytest.raises(ValueError, match=message):
        jxr.load(saved, dataclasses.replace(SMALL, **changes), example)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 3', '"format": 4', "format 4, newer.*Upgrade"),
        ('"sizes": [1000]', '"sizes": [100]', "damaged.*checksum"),
        ("}", "", "damaged.*cannot be read"),
    ],
)
def test_a_changed_manifest(saved, old, new, message):
    manifest = saved / "jaxreplay.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        jxr.load(saved, SMALL, STEP)


@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_damaged_data(saved, harm):
    file = max((f for f in saved.rglob("*") if f.is_file()), key=lambda f: f.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data[:100] if harm == "cut" else data)
    if harm == "delete":
        file.unlink()
    with pytest.raises(ValueError, match="damaged: jaxreplay-data-1"):
        jxr.load(saved, SMALL, STEP)


@pytest.mark.parametrize("name", ["../secret", "/etc/hosts", "jaxreplay-data-1/../../secret"])
def test_a_manifest_cannot_name_a_file_outside_its_folder(saved, name):
    manifest = folder.read_manifest(saved)
    manifest["tables"][0]["blocks"][0][0]["file"] = name
    (saved / "jaxreplay.json").write_text(json.dumps(manifest | {"crc32": folder._crc(manifest)}))
    with pytest.raises(ValueError, match="which is no file of a checkpoint"):
        jxr.load(saved, SMALL, STEP)


def refuse(code):
    def call(*_, **__):
        raise OSError(code, os.strerror(code))

    return call


def test_it_needs_no_links_no_temporary_folder_and_no_renamed_folders(tmp_path, monkeypatch):
    replace = os.replace
    for name in ("symlink", "link", "rename"):
        monkeypatch.setattr(os, name, refuse(errno.EPERM))
    monkeypatch.setattr(os, "replace", lambda a, b: replace(a, b) if a.is_file() else 1 / 0)
    monkeypatch.setattr("tempfile.mkdtemp", refuse(errno.EPERM))
    for value in (1, 2):
        jxr.save(tmp_path, SMALL, holding(value))
    assert value_in(tmp_path) == 2


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks(saved, monkeypatch, code):
    monkeypatch.setattr("fcntl.flock", refuse(code))
    with pytest.raises(OSError, match=r"has no file locks.*save to a local folder"):
        jxr.save(saved, SMALL, holding(2))
    assert SMALL.size(jxr.load(saved, SMALL, STEP)) == 1000


def files_in(path):
    return {x: x.is_file() and x.read_bytes() for x in path.rglob("*") if x.suffix != ".lock"}


# Mountpoint for S3 gives ENOSYS where it cannot rename, and EEXIST where it may not overwrite.
@pytest.mark.parametrize(
    ("code", "message"),
    [
        (errno.ENOSYS, r"cannot rename a file.*save to a local folder"),
        (errno.EEXIST, r"cannot rename a file.*--allow-overwrite"),
        (errno.EIO, os.strerror(errno.EIO)),
    ],
    ids=["ENOSYS", "EEXIST", "EIO"],
)
@pytest.mark.parametrize("is_first", [False, True])
def test_a_failed_rename_leaves_the_folder_as_it_was(saved, monkeypatch, code, message, is_first):
    path = saved.with_name("new") if is_first else saved
    before = files_in(path)
    monkeypatch.setattr(os, "replace", refuse(code))
    with pytest.raises(OSError, match=message) as raised:
        jxr.save(path, SMALL, holding(2))
    assert raised.value.errno == code
    assert files_in(path) == before


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOENT])
def test_a_failed_save_that_cannot_read_the_manifest_keeps_the_old_data(saved, monkeypatch, code):
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Permission denied"):
        patch.setattr(Path, "read_bytes", refuse(code))
        patch.setattr(blocks, "write", refuse(errno.EACCES))
        jxr.save(saved, SMALL, holding(2))
    assert SMALL.size(jxr.load(saved, SMALL, STEP)) == 1000


@pytest.mark.parametrize("owns_state", [False, True])
@pytest.mark.parametrize("other", ["same", "other"])
def test_a_handler_that_saves_during_a_save(tmp_path, monkeypatch, owns_state, other):
    replay, write = jxr.Stateful(SMALL, STEP), blocks.write

    def save(name, value):
        replay.state = holding(value)
        return replay.save(name) if owns_state else jxr.save(name, SMALL, replay.state)

    def signalled(*arguments):
        monkeypatch.setattr(blocks, "write", write)
        signal.raise_signal(signal.SIGALRM)
        return write(*arguments)

    monkeypatch.setattr(blocks, "write", signalled)
    with alarms(lambda *_: save(tmp_path / other, 2)):
        save(tmp_path / "same", 1)
    assert value_in(tmp_path / other) == 2


def test_no_checkpoint(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such path"):
        jxr.load(tmp_path / "missing", SMALL, STEP)
    with pytest.raises(FileNotFoundError, match="no save there finished"):
        jxr.load(tmp_path, SMALL, STEP)


def test_save_leaves_other_files_alone(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, notes):
        with pytest.raises(FileExistsError, match="not a jaxreplay checkpoint"):
            jxr.save(path, SMALL, SMALL.init(STEP))
    assert list(tmp_path.iterdir()) == [notes] and notes.read_text() == "mine"


def holding(value):
    return SMALL.extend(SMALL.init(STEP), {"x": np.full((1000, 8), value)})


def value_in(path):
    (value,) = np.unique(SMALL.contents(jxr.load(path, SMALL, STEP))[0]["x"])
    return value


ODD = [
    "hidden=[256,256]/*?{a}\\b %41#é\n/link/../x.orbax-checkpoint-tmp",
    "gs:/a__lock",
    os.fsdecode(b"\xff"),
]


@pytest.mark.parametrize("name", first_quick(ODD), ids=ascii)
def test_any_path_that_the_system_takes(name, tmp_path):
    (target := tmp_path / "elsewhere" / "deep").mkdir(parents=True)
    if "link" in name:
        (link := tmp_path / name.split("/..")[0]).parent.mkdir(parents=True)
        link.symlink_to(target)
    for value in (1, 2):
        jxr.save(tmp_path / name, SMALL, holding(value))
    assert value_in(tmp_path / name) == 2 and (tmp_path / name / "jaxreplay.json").exists()


def test_format_1_opens_from_any_path(tmp_path):
    needs_orbax()
    moved = shutil.copytree(FIXTURES / "v1/bfloat16", tmp_path / "[a]\\*")
    obs, buffer = np.zeros(2, "bfloat16"), jxr.Buffer(8, storage=jxr.Compact())
    assert buffer.size(jxr.load(moved, buffer, jxr.Transition(obs, obs[0], 0.0, obs, 0, 0))) == 4


def test_files_of_the_system_are_no_obstacle(tmp_path):
    (tmp_path / "lost+found").mkdir()
    (tmp_path / ".DS_Store").write_text("mine")
    jxr.save(tmp_path, SMALL, holding(1))
    assert (tmp_path / ".DS_Store").read_text() == "mine" and (tmp_path / "lost+found").is_dir()


def test_a_save_that_would_not_load_replaces_nothing(saved, monkeypatch):
    before, write = jxr.load(saved, SMALL, STEP), blocks.write

    def write_and_lose(*arguments):
        (entry,) = write(*arguments)
        (saved / entry["file"]).write_bytes(bytes(entry["bytes"]))
        return [entry]

    monkeypatch.setattr(blocks, "write", write_and_lose)
    with pytest.raises(OSError, match="left as it was"):
        jxr.save(saved, SMALL, holding(2))
    assert_equal(jxr.load(saved, SMALL, STEP), before)
    assert len(list(saved.glob("*data*"))) == 1


def test_interrupted_saves_do_not_pile_up(saved, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(blocks, "write", interrupt)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            jxr.save(saved, SMALL, holding(2))
    assert sorted(x.name[-1] for x in saved.glob("*data*")) == ["1", "4"]


def test_all_is_on_the_disk_before_the_old_data_goes(saved, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))

    def noted(source, target):
        events.extend(["switch"] * str(target).endswith("jaxreplay.json"))
        replace(source, target)

    monkeypatch.setattr(os, "replace", noted)
    monkeypatch.setattr(
        shutil, "rmtree", lambda path, **_: events.extend(["delete"] * ("data-1" in str(path)))
    )
    jxr.save(saved, SMALL, holding(2))
    new = [saved, saved / "jaxreplay.json", saved / "jaxreplay-data-2", *saved.glob("*data-2/**/*")]
    assert {path.stat().st_ino for path in new} <= set(events[: events.index("switch")])
    assert events[events.index("switch") :] == ["switch", saved.stat().st_ino, "delete"]


def test_the_cache_of_a_file_is_dropped_once_it_is_synced(saved, monkeypatch):
    events = []
    for name in "fsync", "posix_fadvise":
        monkeypatch.setattr(
            os, name, lambda fd, *_, x=name: events.append((x, os.fstat(fd).st_ino))
        )
    jxr.save(saved, SMALL, holding(2))
    for file in (x.stat().st_ino for x in saved.glob("*data-2/*")):
        assert [name for name, inode in events if inode == file] == ["fsync", "posix_fadvise"]


def test_a_save_needs_no_other_package(tmp_path, monkeypatch):
    for package in "zstandard", "filelock":
        monkeypatch.setitem(sys.modules, package, None)
    jxr.save(tmp_path, SMALL, holding(2))
    assert value_in(tmp_path) == 2


def test_files_are_synced_on_windows(saved, monkeypatch):
    fcntl, synced, synced_at_switch = pytest.importorskip("fcntl"), set(), set()

    def open_no_folder(path, flags):
        return refuse(errno.EACCES)() if path.is_dir() else os.open(path, flags)

    def fsync_if_writable(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            refuse(errno.EBADF)()
        synced.add(os.fstat(descriptor).st_ino)

    def replace(source, target):
        synced_at_switch.update(synced)
        os.replace(source, target)

    # Only this module gets the fake, as pathlib cannot work under another system's name.
    windows = {"name": "nt", "open": open_no_folder, "fsync": fsync_if_writable, "replace": replace}
    monkeypatch.setattr(folder, "os", types.SimpleNamespace(**vars(os) | windows))
    jxr.save(saved, SMALL, holding(2))
    new = [saved / "jaxreplay.json", *saved.glob("*data-2/*")]
    assert synced_at_switch == {file.stat().st_ino for file in new}
    assert value_in(saved) == 2


def test_a_save_during_a_load(saved, monkeypatch):
    read, saver = (
        blocks.read,
        threading.Thread(target=jxr.save, args=(saved, SMALL, holding(2))),
    )

    def overtaken(*arguments):
        if saver.ident is None:
            saver.start()
            saver.join()
        return read(*arguments)

    monkeypatch.setattr(blocks, "read", overtaken)
    assert value_in(saved) == 2
