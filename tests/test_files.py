import os

import pytest

from anfopt.errors import InputError
from anfopt.files import replacing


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


def test_only_an_abandoned_folder_for_the_same_file_is_removed(tmp_path):
    for folder, name in ((".anfopt-dead", "out.txt"), (".anfopt-other", "other.txt")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).touch()
    with replacing(tmp_path / "out.txt") as slow:
        slow.write_text("slow")
        with replacing(tmp_path / "out.txt") as quick:
            quick.write_text("quick")
    assert sorted(os.listdir(tmp_path)) == [".anfopt-other", "out.txt"]
    assert (tmp_path / "out.txt").read_text() == "slow"
