import os

import pytest

from anfopt.errors import InputError
from anfopt.support.files import keep_beside, replacing


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    path = tmp_path / "out.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as temporary:
        temporary.write_text("new")
        raise KeyboardInterrupt
    assert (os.listdir(tmp_path), path.read_text()) == (["out.txt"], "old")


def test_links_and_permissions_survive(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link.npy"
    real.touch(0o640)
    link.symlink_to(real)
    with replacing(link) as temporary:
        assert temporary.suffix == ".npy"
        temporary.write_text("new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (
        True,
        "new",
        0o640,
    )


@pytest.mark.parametrize("name", [".", "missing/out.txt"])
def test_a_path_that_cannot_be_written_is_an_input_error(tmp_path, name):
    with pytest.raises(InputError, match="cannot write"), replacing(tmp_path / name):
        pass


def test_the_folder_of_another_run_is_left_alone(tmp_path):
    (tmp_path / ".anfopt-dead").mkdir()
    (tmp_path / ".anfopt-dead/out.txt").write_text("kept")
    with replacing(tmp_path / "out.txt") as slow:
        slow.write_text("slow")
        with replacing(tmp_path / "out.txt") as quick:
            quick.write_text("quick")
    assert sorted(os.listdir(tmp_path)) == [".anfopt-dead", "out.txt"]
    assert (tmp_path / ".anfopt-dead/out.txt").read_text() == "kept"
    assert (tmp_path / "out.txt").read_text() == "slow"


def test_a_side_file_takes_the_place_of_no_other(tmp_path):
    def save(content):
        with replacing(tmp_path / "m") as temporary:
            temporary.with_name("side").write_text(content)
            return keep_beside(temporary.with_name("side"), tmp_path / "m", "tag", "x", plain=True)

    (tmp_path / "m.tag-2.x").symlink_to("nowhere")
    names = [save(content) for content in "abcab"]
    assert names == ["m.x", "m.tag.x", "m.tag-3.x", "m.x", "m.tag.x"]
    with pytest.raises(InputError, match="in the way"), replacing(tmp_path / "m") as temporary:
        temporary.write_text("new")
        temporary.with_name("m.x").write_text("d")
    assert [(tmp_path / name).read_text() for name in ("m", *names[:3])] == ["", "a", "b", "c"]
