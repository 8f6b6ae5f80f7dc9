import wave

import numpy as np
import pytest
import soundfile

from anfopt.data import Meta, Step, audio, open_source
from anfopt.errors import InputError


@pytest.mark.parametrize(
    ("name", "subtype"),
    [
        *[
            ("A.WAV", each)
            for each in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "ULAW", "GSM610")
        ],
        *[("a.flac", each) for each in ("PCM_16", "PCM_24")],
    ],
)
def test_scaled_samples_are_what_a_loader_gives(tmp_path, noise, reads, name, subtype):
    values = noise((20_000, 1 if subtype == "GSM610" else 2), "f8") / 8
    soundfile.write(tmp_path / name, values, 8000, subtype)
    with open_source(tmp_path / name) as source:
        stored = source.read()
    scaled = stored * (source.scale.slope if source.scale else 1)
    np.testing.assert_array_equal(scaled, soundfile.read(tmp_path / name, always_2d=True)[0])
    assert reads(tmp_path / name, stored, "TC").meta.sample_rate == 8000


def test_the_rate_follows_the_grid(tmp_path, noise, save):
    values, meta = noise((1, 2, 999), "i2"), Meta(sample_rate=16000).moved({"T": Step(1 / 3)})
    with wave.open(str(save(tmp_path / "a.wav", values, "NCT", meta))) as file:
        assert (file.getframerate(), file.getnchannels()) == (48000, 2)
        assert file.readframes(1000) == values[0].T.astype("<i2").tobytes()
    for rate, cause in ((None, "needs a sample rate"), (62.5, "would be 62.5")):
        with pytest.raises(InputError, match=cause):
            save(tmp_path / "b.wav", values, "NCT", Meta(sample_rate=rate))


@pytest.mark.parametrize(("name", "flavour"), [("a.flac", None), ("a.wav", "24-bit")])
def test_24_bits_are_rounded(tmp_path, save, reads, name, flavour):
    values = np.int32([127, 129, -129, 2**31 - 1, -(2**31)])
    save(tmp_path / name, values, "T", Meta(sample_rate=8000, flavour=flavour))
    reads(tmp_path / name, np.int32([[0], [256], [-256], [2**31 - 256], [-(2**31)]]))


def test_a_large_output_is_rf64(tmp_path, monkeypatch, noise, save, reads):
    monkeypatch.setattr(audio, "BIG", 1000)
    path = save(tmp_path / "a.wav", noise((600, 1), "f4"), "TC", Meta(sample_rate=8000))
    assert path.read_bytes()[:4] == b"RF64"
    reads(path, noise((600, 1), "f4"))


def test_a_wav_that_went_through_a_pipe_is_whole(tmp_path, noise, save, reads):
    path = save(tmp_path / "a.wav", noise((600, 1), "i2"), "TC", Meta(sample_rate=8000))
    content = bytearray(path.read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    path.write_bytes(content)
    reads(path, noise((600, 1), "i2"))
