import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from anfopt.data import Meta, Scale, Step, open_source
from anfopt.errors import InputError

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize(
    ("mode", "read_as", "options"),
    [
        ("1", "L", {}),
        ("L", "L", {}),
        ("L", "L", {"transparency": 3}),
        ("LA", "LA", {}),
        ("P", "RGB", {}),
        ("P", "RGB", {"bits": 4}),
        ("P", "RGBA", {"transparency": 3}),
        ("RGB", "RGB", {"transparency": (1, 2, 3)}),
        ("RGBA", "RGBA", {}),
        ("L", "L", {"format": "JPEG"}),
        ("RGB", "RGB", {"format": "JPEG", "progressive": True}),
        ("CMYK", "RGB", {"format": "JPEG"}),
    ],
)
def test_modes_are_read_as_pillow_shows_them(tmp_path, noise, reads, mode, read_as, options):
    image = Image.fromarray(noise((30, 41, 4)))
    image = image.convert("RGB").quantize(16) if mode == "P" else image.convert(mode)
    image.save(tmp_path / "A.PNG", **options)
    with Image.open(tmp_path / "A.PNG") as saved:
        source = reads(tmp_path / "A.PNG", np.asarray(saved.convert(read_as)))
    assert (source.scale, source.meta.alpha) == (Scale(1 / 255), "A" in read_as)


@pytest.mark.parametrize("shape", [(30, 41), (30, 41, 2), (30, 41, 3), (30, 41, 4), (30, 3)])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_a_png_keeps_every_bit(tmp_path, noise, save, reads, shape, dtype):
    values = noise(shape, dtype)
    path = save(tmp_path / "a.png", values.T, "YXC"[: len(shape)][::-1])
    np.testing.assert_array_equal(imagecodecs.png_decode(path.read_bytes()), values)
    assert reads(path, values).scale == Scale(1 / np.iinfo(dtype).max)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(tmp_path, noise, save, reads, name, orientation):
    path = save(tmp_path / name, noise((20, 30, 3)), "YXC", Meta(orientation=orientation))
    with Image.open(path) as image:
        assert image.getexif().get(274, 1) == orientation
        assert reads(path, np.asarray(ImageOps.exif_transpose(image))).meta.orientation == 1


@pytest.mark.parametrize("name", ["b.jpg", "b.png"])
def test_profile_and_resolution_survive(tmp_path, save, name):
    values = np.broadcast_to(np.uint8([200, 100, 50]), (16, 16, 3))
    Image.fromarray(values).save(tmp_path / "a.jpg", icc_profile=PROFILE, dpi=(100, 100))
    with open_source(tmp_path / "a.jpg") as source:
        meta = source.meta.moved({"X": Step(0.5, -0.25)})
    with Image.open(save(tmp_path / name, values, "YXC", meta)) as image:
        assert image.info["icc_profile"] == PROFILE
        assert image.info["dpi"] == pytest.approx((200, 100), abs=0.02)
        np.testing.assert_allclose(np.asarray(image, int), values, atol=1)
    with Image.open(save(tmp_path / name, values[..., 0], "YX", meta)) as image:
        assert "icc_profile" not in image.info


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_pillows_limit_on_pixels_does_not_apply(tmp_path, monkeypatch, save, reads, name):
    values = np.zeros((1100, 1000), "u1")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 300_000)
    reads(save(tmp_path / name, values, "YX"), values)


def test_absurd_headers_are_refused_on_opening(tmp_path, noise, save):
    png = bytearray(save(tmp_path / "a.png", noise((8, 8)), "YX").read_bytes())
    png[16:24] = struct.pack(">II", 100_000, 100_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    jpeg = bytearray(save(tmp_path / "a.jpg", noise((8, 8)), "YX").read_bytes())
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60_000, 60_000)
    for name, content in (("a.png", png), ("a.jpg", jpeg)):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=f"{name}: it is far too short"):
            open_source(tmp_path / name)
