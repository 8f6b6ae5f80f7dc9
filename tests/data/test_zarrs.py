import subprocess
import sys

import numpy as np
import pytest
import zarr

from anfopt.data import Meta, Step, create_sink, open_source
from anfopt.data.meta import Geo, Ruler, as_matrix
from anfopt.errors import InputError


@pytest.mark.parametrize(
    ("options", "axes"),
    [
        ({"zarr_format": 2, "order": "F"}, None),
        ({"zarr_format": 2, "attributes": {"_ARRAY_DIMENSIONS": ["band", "y", "x"]}}, "CYX"),
        ({"dimension_names": ["z", "y", "x"]}, "ZYX"),
        ({"shards": (2, 32, 32)}, None),
    ],
)
def test_arrays_are_read(tmp_path, noise, reads, options, axes):
    values = noise((3, 40, 50), "i2")
    zarr.create_array(tmp_path / "any", data=values, chunks=(2, 16, 16), **options)
    assert reads(tmp_path / "any", values, axes).chunks == (2, 16, 16)


@pytest.mark.parametrize("version", [2, 3])
def test_an_image_keeps_its_place(tmp_path, noise, reads, save, version):
    def level(name, size):
        steps = [{"type": "scale", "scale": [1, size, size]}]
        steps.append({"type": "translation", "translation": [0, 10, 20]})
        return {"path": name, "coordinateTransformations": steps}

    axes = [{"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]
    image = {"multiscales": [{"axes": axes, "datasets": [level("s0", 2), level("s1", 4)]}]}
    path, values = tmp_path / "a.zarr", noise((2, 20, 30))
    group = zarr.create_group(
        path, zarr_format=version, attributes=image if version == 2 else {"ome": image}
    )
    group.create_array("s0", data=values)
    group.create_array("s1", data=values[:, ::2, ::2])
    assert reads(path / "s1", values[:, ::2, ::2], "CYX").meta.rulers["X"].size == 4
    meta = reads(path, values, "CYX").meta.moved({"X": Step(0.5, -0.25)})
    save(tmp_path / "b.zarr", values.transpose(1, 2, 0)[None], "NYXC", meta)
    assert reads(tmp_path / "b.zarr", values, "CYX").meta.rulers["X"] == Ruler(
        1, "micrometer", 19.5
    )
    written = zarr.open_group(tmp_path / "b.zarr", mode="r", zarr_format=version).attrs
    dataset = written.get("ome", written)["multiscales"][0]["datasets"][0]
    assert [step[step["type"]] for step in dataset["coordinateTransformations"]] == [
        [1, 2, 1],
        [0, 10, 19.5],
    ]


def test_a_map_is_described_for_other_readers(tmp_path, noise, save):
    matrix = as_matrix([10, 0, 0, 505, 0, -10, 0, 895, *[0] * 7, 1])
    meta = Meta(geo=Geo(matrix, keys=(1, 1, 0, 1, 3072, 0, 1, 32633)))
    found = zarr.open_array(save(tmp_path / "a.zarr", noise((8, 8)), "YX", meta)).attrs
    assert found["spatial:transform"] == [10, 0, 500, 0, -10, 900]
    assert found["proj:code"] == "EPSG:32633"


def test_a_group_of_several_names_a_member(tmp_path, noise, reads):
    group = zarr.create_group(tmp_path / "a.zarr")
    group.create_array("raw", data=noise((4, 4)))
    reads(tmp_path / "a.zarr", noise((4, 4)))
    group.create_array("labels", data=noise((4, 4)))
    with pytest.raises(InputError, match=r"2 members\. Give one of them, such as .*labels"):
        open_source(tmp_path / "a.zarr")


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("c/0/0", {}),
        ("c/0/0", {"compressors": None}),
        ("c/0/0", {"compressors": zarr.codecs.BloscCodec(), "shards": (40, 40)}),
        ("c/0/0", {"compressors": zarr.codecs.BloscCodec()}),
        ("0.0", {"compressors": {"id": "blosc"}, "zarr_format": 2}),
    ],
)
@pytest.mark.parametrize("size", [0, 800])
def test_a_cut_chunk_is_an_error(tmp_path, noise, key, options, size):
    zarr.create_array(tmp_path / "a.zarr", data=noise((40, 40)), chunks=(40, 40), **options)
    chunk = tmp_path / "a.zarr" / key
    chunk.write_bytes(chunk.read_bytes()[:size])
    with pytest.raises(InputError, match=r"a\.zarr"), open_source(tmp_path / "a.zarr") as source:
        source.read()


def test_another_process_joins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ("a.ome.zarr", (8, 8), "u1", "YX", None, (4, 4))
    code = f"""import numpy, anfopt.data
with anfopt.data.join_sink(*{arguments}) as sink:
    sink.write((slice(4, 8),), numpy.full((4, 8), 2, "u1"))"""
    with create_sink(*arguments) as sink:
        subprocess.run([sys.executable, "-c", code], check=True)
        sink.write(np.s_[:4, :], np.ones((4, 8), "u1"))
        with pytest.raises(InputError, match="whole chunks"):
            sink.write(np.s_[:3, :], np.ones((3, 8), "u1"))
        assert not (tmp_path / "a.ome.zarr").exists()
    assert zarr.open_array("a.ome.zarr/0")[:, 0].tolist() == [1] * 4 + [2] * 4


@pytest.mark.parametrize("name", ["a.zarr", "a.ome.zarr"])
@pytest.mark.parametrize("flavour", [None, "zarr2"])
def test_only_an_earlier_output_is_replaced(tmp_path, noise, save, reads, name, flavour):
    path = save(tmp_path / name, noise((300, 20)), "YX", Meta(flavour=flavour))
    reads(save(path, noise((9, 9)), "YX"), noise((9, 9)))
    (path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not just one Zarr array"):
        save(path, noise((5, 5)), "YX")
    reads(path, noise((9, 9)))
    assert list(tmp_path.iterdir()) == [path]
