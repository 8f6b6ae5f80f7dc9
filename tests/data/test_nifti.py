import nibabel
import numpy as np
import pytest

from anfopt.data import Meta, Scale, Step, open_source
from anfopt.data.meta import Ruler

AFFINE = np.array([[0, -2, 0, 90], [1.5, 0, 0, -120], [0, 0, -3, 40], [0, 0, 0, 1]])


@pytest.mark.parametrize("name", ["a.nii", "A.NII.GZ"])
@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((9, 8), "XY"),
        ((9, 8, 7), "XYZ"),
        ((9, 8, 7, 2), "XYZC"),
        ((9, 8, 7, 1, 3), "XYZC"),
        ((5, 4, 3, 2, 3), "XYZTC"),
    ],
)
def test_volumes_are_read_in_nibabels_order(tmp_path, noise, reads, name, kind, shape, axes):
    values = noise(shape, "i2")
    image = kind(values, AFFINE, kind.header_class(endianness=">"), dtype="i2")
    image.header.set_slope_inter(2, -1024)
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"a note"))
    image.to_filename(tmp_path / name)
    assert reads(tmp_path / name, values.squeeze(), axes).scale == Scale(2, -1024)


def test_colour_voxels_are_channels(tmp_path, noise, reads):
    values = noise((9, 8, 7, 3))
    packed = values.view([(name, "u1") for name in "RGB"])[..., 0]
    nibabel.Nifti1Image(packed, AFFINE).to_filename(tmp_path / "a.nii")
    reads(tmp_path / "a.nii", values, "XYZC")


@pytest.mark.parametrize("name", ["b.nii", "b.nii.gz"])
@pytest.mark.parametrize("channels", [1, 3])
def test_both_affines_follow_the_grid(tmp_path, noise, save, name, channels):
    image = nibabel.Nifti1Image(noise((8, 8, 8)), None)
    shear = AFFINE + np.eye(4, k=2) * [[0.5], [0], [0], [0]]
    image.set_qform(AFFINE, 1)
    image.set_sform(shear, 4)
    image.header.set_xyzt_units("mm")
    image.to_filename(tmp_path / "a.nii")
    with open_source(tmp_path / "a.nii") as source:
        meta = source.meta.moved({"X": Step(2, 0.5), "Z": Step(1, 2)})
    values = noise((1, channels, 4, 8, 6), "f4")
    written = nibabel.load(save(tmp_path / name, values, "NCZYX", meta))
    np.testing.assert_array_equal(written.dataobj, values.T.squeeze())
    header = written.header
    np.testing.assert_allclose(header.get_qform() @ (1, 2, 3, 1), AFFINE @ (2.5, 2, 5, 1), 1e-6)
    np.testing.assert_allclose(header.get_sform() @ (1, 2, 3, 1), shear @ (2.5, 2, 5, 1), 1e-6)
    assert (header["qform_code"], header["sform_code"]) == (1, 4)
    assert (header.get_zooms()[:3], header.get_xyzt_units()[0]) == ((3, 2, 3), "mm")


def test_sizes_come_from_other_formats_and_a_long_axis_is_nifti_2(tmp_path, noise, save):
    meta = Meta(rulers={"X": Ruler(500, "nanometer"), "Y": Ruler(2, "micrometer")})
    written = nibabel.load(save(tmp_path / "a.nii", noise((2, 40_000)), "YX", meta))
    assert isinstance(written, nibabel.Nifti2Image) and written.shape == (40_000, 2)
    assert written.header.get_zooms() == pytest.approx((0.5, 2))
    assert written.header.get_xyzt_units()[0] == "micron"
