import io
import os
from datetime import UTC, datetime

import pytest
from forkdfs import (
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    SandboxException,
    WriteInfo,
)


def test_every_kind_of_data_comes_back(box):
    binary = os.urandom(1_500_000)
    for data, expected in [
        ("é\r\n", "é\r\n".encode()),
        (binary, binary),
        (bytearray(b"a"), b"a"),
        (io.BytesIO(binary), binary),
        (io.StringIO("é"), "é".encode()),
        (iter([b"a", b"", b"b"]), b"ab"),
        ("", b""),
    ]:
        assert box.files.write("/a/b/c", data) == WriteInfo("c", FileType.FILE, "/a/b/c")
        assert box.files.read("/a/b/c", format="bytes") == expected
    box.files.write_files([{"path": "/a/1", "data": b"\xff1"}, {"path": "/a/2\n", "data": "2"}])
    assert box.files.read("/a/1") == "\ufffd1"
    assert list(box.files.read("/a/2\n", "stream")) == [b"2"]


def test_relative_paths_agree_with_commands(fresh):
    fresh.files.write("here.txt", "1")
    fresh.files.write("~/home.txt", "2")
    assert fresh.commands.run("cat here.txt ~/home.txt").stdout == "12"
    (fresh.path / "ctl").write_text("cd /tmp\nuser nobody")
    assert fresh.files.write("there.txt", "3").path == "/tmp/there.txt"
    assert fresh.files.get_info("there.txt").owner == "nobody"


def test_entries(box):
    box.commands.run(
        "mkdir -p /e/d/deep; cd /e; printf abc >d/f; chmod 640 d/f; chown daemon:adm d/f;"
        "touch -d @1000000000 d/f; ln -s /e/d link; mkfifo fifo; touch -d @99999999999999 d/deep"
    )
    assert [(entry.name, entry.type) for entry in box.files.list("/e")] == [
        ("d", FileType.DIR),
        ("fifo", None),
        ("link", FileType.SYMLINK),
    ]
    paths = [entry.path for entry in box.files.list("/e/", depth=5)]
    assert paths == ["/e/d", "/e/d/deep", "/e/d/f", "/e/fifo", "/e/link"]
    file, link = box.files.get_info("/e/link/f"), box.files.get_info("/e/link")
    assert (file.size, file.mode, file.permissions) == (3, 0o640, "-rw-r-----")
    assert (file.owner, file.group, link.owner) == ("daemon", "adm", "root")
    assert file.modified_time == datetime.fromtimestamp(1_000_000_000, UTC)
    assert (link.symlink_target, link.symlink_target_type) == ("/e/d", FileType.DIR)
    assert box.files.get_info("/").type is FileType.DIR


def test_make_rename_and_remove(box):
    assert [box.files.make_dir("/m/n"), box.files.make_dir("/m/n")] == [True, False]
    box.files.write("/m/n/f", "x")
    assert box.files.rename("/m/n", "/m/o/p").path == "/m/o/p"
    assert [box.files.exists(p) for p in ("/m/n", "/m/o/p/f", "/m/o/p/f/g")] == [False, True, False]
    box.files.remove("/m")
    box.files.remove("/m")
    assert not box.files.exists("/m")


def test_a_user_owns_what_is_made_for_them(box):
    box.files.write("/tmp/u/f", "x", user="nobody")
    owners = box.commands.run("stat -c %U /tmp /tmp/u /tmp/u/f").stdout.split()
    assert owners == ["root", "nobody", "nobody"]
    with pytest.raises(SandboxException, match="missing"):
        box.files.write("/tmp/u/f", "lost", user="missing")
    assert box.files.read("/tmp/u/f") == "x"


def test_mistakes_are_named_and_lose_nothing(box):
    files = box.files
    files.write("/kept", "x")
    for call in (files.read, files.get_info, files.list, lambda p: files.rename(p, "/new/x")):
        with pytest.raises(FileNotFoundException, match="'/missing'"):
            call("/missing")
    for call, words in [
        (lambda: files.read("/etc"), "Is a directory"),
        (lambda: files.read("/kept", "lines"), "format"),
        (lambda: files.list("/kept"), "Not a directory"),
        (lambda: files.list("/", depth=0), "depth"),
        (lambda: files.make_dir("/kept"), "exists"),
        (lambda: files.write("/kept", 5), "not int"),
        (lambda: files.write("/kept", {"a": "b"}), "not dict"),
        (lambda: files.write("/kept", [1, 2]), "not int"),
        (lambda: files.write("/kept\0", ""), "NUL"),
        (lambda: files.remove(""), "empty"),
        (lambda: files.remove("/tmp/.."), "root"),
    ]:
        with pytest.raises(InvalidArgumentException, match=words):
            call()
    assert (files.read("/kept"), files.exists("/new")) == ("x", False)


def test_no_path_or_link_reaches_the_host(box, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("host")
    up = "../" * 30
    box.commands.run(f"ln -s {tmp_path} /abs; ln -s {up}{tmp_path} /rel; ln -s / /tmp/top")
    paths = ["/abs/secret", "/rel/secret", f"{up}{secret}", f"/{secret}", f"/tmp/top{secret}"]
    for path in [*paths, "/../ctl", "/tmp/top/../ctl", f"/proc/self/root/{up}{secret}"]:
        with pytest.raises(FileNotFoundException):
            box.files.read(path)
    box.files.make_dir(str(tmp_path))
    for path in paths:
        box.files.write(path, path)
        assert box.files.read(str(secret)) == path
        box.files.remove(path)
    assert secret.read_text() == "host"


def test_special_files_neither_hang_nor_fill_the_host(box):
    box.commands.run("mkfifo /tmp/fifo; truncate -s 1T /tmp/huge; ln -s loop /tmp/loop")
    for call in (box.files.read, lambda path: box.files.write(path, "x")):
        with pytest.raises(InvalidArgumentException, match="not a regular file"):
            call("/tmp/fifo")
        for path in ("/dev/zero", "/tmp/loop"):
            with pytest.raises(SandboxException, match=path):
                call(path)
    with pytest.raises(InvalidArgumentException, match="stream"):
        box.files.read("/tmp/huge")
    assert set(next(box.files.read("/tmp/huge", "stream"))) == {0}
