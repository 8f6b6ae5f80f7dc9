import struct

import numpy as np
import pytest
import tifffile
from PIL import Image

from anfopt.data import Meta, Step, create_sink, open_source, raw, tiff, tiff_writing
from anfopt.data.meta import Ruler
from anfopt.errors import InputError

GREY = {"photometric": "minisblack"}
PLANAR = {"planarconfig": "separate", **GREY}


@pytest.mark.parametrize(
    ("shape", "dtype", "axes", "options"),
    [
        ((50, 70), "u1", "YX", {}),
        ((1, 70), "u1", "YX", {}),
        ((50, 70), "u2", "YX", {"byteorder": ">", "rowsperstrip": 7}),
        ((50, 70), "bool", "YX", GREY),
        ((50, 70, 3), "u1", "YXC", {"tile": (16, 32), "compression": "lzw", "predictor": True}),
        ((50, 70, 3), "u2", "YXC", {"tile": (16, 32), "byteorder": ">", "photometric": "rgb"}),
        ((50, 70, 3), "u1", "YXC", {"rowsperstrip": 9, "compression": "packbits"}),
        ((50, 70), "f4", "YX", {"compression": "zstd", "predictor": True, "bigtiff": True}),
        ((5, 50, 70), "i2", "CYX", {"tile": (32, 16), "compression": "zlib", **PLANAR}),
        ((5, 50, 70), "i2", "CYX", PLANAR),
        ((50, 70, 5), "f8", "YXC", {"planarconfig": "contig", **GREY}),
        ((6, 50, 70), "u2", "ZYX", {"compression": "zlib", "metadata": None}),
        ((6, 50, 70, 3), "u1", "ZYXC", {}),
        ((6, 50, 70), "u2", "ZYX", {"truncate": True}),
        (
            (6, 50, 70),
            "u1",
            "ZYX",
            {"tile": (4, 16, 16), "volumetric": True, "compression": "zlib"},
        ),
        ((6, 2, 20, 30), "u2", "ZCYX", {"imagej": True, "metadata": {"axes": "ZCYX"}}),
        ((2, 5, 20, 30), "u2", "CZYX", {"ome": True, "metadata": {"axes": "CZYX"}}),
        ((5, 20, 30), "u2", "TYX", {"metadata": {"axes": "TYX"}}),
        ((2, 5, 20, 30), "u2", None, {}),
    ],
)
def test_layouts_are_read_by_windows(tmp_path, noise, reads, shape, dtype, axes, options):
    values = noise(shape, dtype)
    tifffile.imwrite(tmp_path / "A.TIF", values, **options)
    reads(tmp_path / "A.TIF", values, axes)


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<f4", ">f4"])
@pytest.mark.parametrize("predictor", [False, True])
def test_a_long_strip_has_windows(tmp_path, monkeypatch, noise, reads, dtype, predictor):
    monkeypatch.setattr(tiff, "LONGEST_STRIP", 1000)
    monkeypatch.setattr(raw, "BUFFER", 999)
    values = noise((2, 50, 70, 3), dtype[1:])
    options = {"byteorder": dtype[0], "photometric": "rgb", "rowsperstrip": 40}
    tifffile.imwrite(tmp_path / "a.tif", values, compression="zlib", predictor=predictor, **options)
    assert reads(tmp_path / "a.tif", values).chunks == (1, 1, 1, 1)


def test_a_slide_is_read_at_its_full_level(tmp_path, noise, reads):
    values, path = noise((96, 128, 3)), tmp_path / "a.svs"
    options = {"compression": "jpeg", "metadata": None, "tile": (32, 32)}
    with tifffile.TiffWriter(path) as file:
        file.write(values, description="Aperio Image Library\n128x96|MPP = 0.25|x = 1", **options)
        file.write(values[::8, ::8], description="Aperio thumbnail", metadata=None)
        file.write(values[::2, ::2], description="Aperio level", **options)
    source = reads(path, tifffile.imread(path), "YXC")
    assert source.chunks == (32, 32, 3) and source.meta.rulers["X"] == Ruler(0.25, "micrometer")
    assert "it is a pyramid, whose full level is read" in source.assumed


def test_frames_saved_one_by_one_are_a_stack(tmp_path, noise, reads):
    values = noise((5, 20, 30))
    for frame in values:
        tifffile.imwrite(tmp_path / "a.tif", frame, append=True)
    assert reads(tmp_path / "a.tif", values, "ZYX").assumed == ("its 5 pages are taken as depth",)


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_palette_is_expanded(tmp_path, noise, reads, compression):
    image = Image.fromarray(noise((30, 40, 3))).quantize(50)
    image.save(tmp_path / "a.tif", compression=compression)
    reads(tmp_path / "a.tif", np.asarray(image.convert("RGB")), "YXC")


def test_white_is_large(tmp_path, noise, reads):
    values = noise((30, 40))
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="miniswhite")
    reads(tmp_path / "a.tif", 255 - values)


@pytest.mark.parametrize(
    ("dtype", "text"), [("i2", "-9"), ("i2", "9999.0"), ("f4", "-3.40282e+38")]
)
def test_sparse_tiles_are_nodata(tmp_path, reads, save, caplog, dtype, text):
    tiles = iter([np.ones((16, 16), dtype), None])
    options = {"tile": (16, 16), "extratags": [(42113, "s", 0, text, True)], "compression": "zlib"}
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=(16, 32), dtype=dtype, **options)
    values = np.tile(np.repeat(np.array([1, float(text)], dtype), 16), (16, 1))
    source = reads(tmp_path / "a.tif", values)
    assert source.meta.nodata == float(values[0, -1])
    assert ["1 tiles or strips are left out" in each for each in source.assumed] == [True]
    assert reads(save(tmp_path / "b.tif", values, "YX", source.meta), values).meta == source.meta
    assert not caplog.records


def test_an_absurd_count_of_pages_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.ome.tif", np.zeros((8, 8), "u1"))
    text = tifffile.tiffcomment(tmp_path / "a.ome.tif")
    tifffile.tiffcomment(tmp_path / "a.ome.tif", text.replace('SizeZ="1"', 'SizeZ="4000000000"'))
    with pytest.raises(InputError, match="declares 4000000000 pages"):
        open_source(tmp_path / "a.ome.tif")


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"ome": True}, {"metadata": None}])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_cut_stack_is_never_a_shorter_stack(tmp_path, noise, options, compression, capfd):
    path, values = tmp_path / "a.tif", noise((6, 20, 30))
    tifffile.imwrite(path, values, compression=compression, **options)
    whole = path.read_bytes()
    for size in range(0, len(whole) - 40, 131):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"a\.tif"), open_source(path) as source:
            source.read()
    assert not capfd.readouterr().err


@pytest.mark.parametrize("options", [{}, {"compression": "lzw"}, {"tile": (16, 16)}])
def test_an_absurd_header_is_refused_on_opening(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((8, 8), "u1"), metadata=None, **options)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+b") as file:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            if tag := file.pages[0].tags.get(name):
                tag.overwrite(100_000)
    with pytest.raises(InputError, match=r"a\.tif"):
        open_source(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("shape", "dtype", "axes", "stored"),
    [
        ((50, 70), "u1", "YX", "YX"),
        ((1, 1), "u1", "YX", "YX"),
        ((1, 3, 50, 70), "u1", "NCYX", "YXC"),
        ((50, 1100, 3), "u2", "YXC", "YXC"),
        ((2, 50, 70), "i2", "CYX", "YXC"),
        ((4, 50, 70), "u1", "CYX", "YXC"),
        ((7, 50, 70), "f4", "CYX", "YXC"),
        ((50, 70), "f2", "YX", "YX"),
        ((50, 3), "i8", "YX", "YX"),
        ((70, 50, 3), "i4", "XYZ", "ZYX"),
        ((2, 4, 20, 30), "f4", "CZYX", "CZYX"),
        ((3, 4, 20, 30), "u1", "CZYX", "ZYXC"),
        ((2, 2, 4, 20, 30), "u2", "TCZYX", "TCZYX"),
    ],
)
@pytest.mark.parametrize("chunk", [None, 16])
def test_tiles_are_written_in_any_order(
    tmp_path, noise, save, reads, shape, dtype, axes, stored, chunk
):
    values = noise(shape, dtype)
    path = save(tmp_path / "a.tif", values, axes, chunks=chunk and (chunk,) * len(shape))
    expected = np.einsum(f"{axes}->{stored}", values).astype(dtype)
    np.testing.assert_array_equal(tifffile.imread(path), expected, strict=True)
    reads(path, expected, stored)


def test_libtiff_reads_a_picture(tmp_path, noise, save):
    values, profile = noise((40, 1100, 4)), b"\0" * 16 + b"RGB " + b"\0" * 108
    rulers = {"X": Ruler(1 / 300, "inch"), "Y": Ruler(1 / 150, "inch")}
    meta = Meta(rulers=rulers, profile=profile, alpha=True)
    with Image.open(save(tmp_path / "a.tif", values, "YXC", meta)) as image:
        np.testing.assert_array_equal(image, values)
        assert (image.mode, image.info["dpi"]) == ("RGBA", (300, 150))
        assert image.info["icc_profile"] == profile
    with open_source(tmp_path / "a.tif") as source:
        assert source.meta == meta


def test_a_large_output_is_a_bigtiff(tmp_path, monkeypatch, noise, save, reads):
    monkeypatch.setattr(tiff_writing, "BIG", 3000)
    for rows, version in ((20, 42), (60, 43)):
        path = save(tmp_path / "a.tif", noise((rows, 50)), "YX")
        assert struct.unpack_from("=H", path.read_bytes(), 2) == (version,)
        reads(path, noise((rows, 50)))


def test_a_missing_tile_is_not_committed(tmp_path):
    with pytest.raises(InputError, match="never written"):
        create_sink(tmp_path / "a.tif", (20, 20), "u1", "YX").commit()
    assert not list(tmp_path.iterdir())


def geo_keys(raster_type):
    return (34735, "H", 16, (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, raster_type, 3072, 0, 1, 32633))


@pytest.mark.parametrize(
    ("raster_type", "given", "expected"),
    [
        (
            1,
            {33550: (10, 20, 0), 33922: (1, 1, 0, 510, 880, 0)},
            {33550: (5, 10, 0), 33922: (0, 0, 0, 520, 900, 0)},
        ),
        (
            2,
            {33550: (10, 20, 0), 33922: (0, 0, 0, 500, 900, 0)},
            {33550: (5, 10, 0), 33922: (0, 0, 0, 517.5, 905, 0)},
        ),
        (
            1,
            {34264: (8, 6, 0, 500, 6, -8, 0, 900, *[0] * 7, 1)},
            {34264: (4, 3, 0, 516, 3, -4, 0, 912, *[0] * 7, 1)},
        ),
        (
            1,
            {33922: (2, 0, 0, 5, 6, 0, 10, 8, 0, 7, 8, 0)},
            {33922: (0, 0, 0, 5, 6, 0, 16, 16, 0, 7, 8, 0)},
        ),
    ],
)
def test_a_map_stays_in_place(tmp_path, noise, save, raster_type, given, expected):
    """Two columns are cropped, and the resolution is doubled."""
    tags = [(code, "d", len(value), value) for code, value in given.items()]
    tags += [geo_keys(raster_type), (34737, "s", 0, "UTM 33|"), (42113, "s", 0, "nan")]
    tifffile.imwrite(tmp_path / "a.tif", noise((8, 10), "f4"), extratags=tags)
    with open_source(tmp_path / "a.tif") as source:
        meta = source.meta.moved({"X": Step(0.5, 1.75), "Y": Step(0.5, -0.25)})
    with open_source(save(tmp_path / "b.zarr", noise((16, 16), "f4"), "YX", meta)) as source:
        save(tmp_path / "b.tif", source.read(), "YX", source.meta)
    with tifffile.TiffFile(tmp_path / "b.tif") as file:
        found = {tag.code: tag.value for tag in file.pages[0].tags if tag.code > 30000}
    assert found == {34735: geo_keys(raster_type)[3], 34737: "UTM 33|", 42113: "nan", **expected}


def test_voxel_sizes_follow_in_imagej_and_ome(tmp_path, noise, save):
    values, metadata = noise((4, 2, 20, 30), "u2"), {"axes": "ZCYX", "unit": "um", "spacing": 3}
    tifffile.imwrite(tmp_path / "a.tif", values, imagej=True, resolution=(4, 2), metadata=metadata)
    with open_source(tmp_path / "a.tif") as source:
        meta = source.meta.moved(dict.fromkeys("XZ", Step(2, 0.5)))
    with tifffile.TiffFile(save(tmp_path / "b.tif", values, "ZCYX", meta)) as file:
        assert (file.imagej_metadata["spacing"], file.imagej_metadata["unit"]) == (6, "um")
        assert file.pages[0].resolution == (2, 2) and not file.pages[0].is_tiled
    with tifffile.TiffFile(save(tmp_path / "b.ome.tif", values, "ZCYX", meta)) as file:
        assert 'PhysicalSizeZ="6.0" PhysicalSizeZUnit="µm"' in file.ome_metadata
    for name in ("b.tif", "b.ome.tif"):
        with open_source(tmp_path / name) as source:
            sizes = {axis: r.size_in("micrometer") for axis, r in source.meta.rulers.items()}
            assert (source.axes, sizes) == ("ZCYX", {"X": 0.5, "Y": 0.5, "Z": 6})
