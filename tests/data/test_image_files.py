import io

import pytest
from PIL import Image, PngImagePlugin

from mumu_data.fingerprints import take_fingerprint
from mumu_data.splitting.image_files import degraded_file, write_anonymous
from tests.data.helpers import picture


def with_metadata(mode, file_format, **options):
    exif, text, file = Image.Exif(), PngImagePlugin.PngInfo(), io.BytesIO()
    exif[270], exif[274] = "secret", 6
    text.add_text("Title", "secret")
    metadata = {
        "exif": exif,
        "comment": b"secret",
        "xmp": b"secret",
        "icc_profile": b"secret",
        "pnginfo": text,
    }
    picture(0).convert(mode).save(file, file_format, dpi=(300, 300), **metadata, **options)
    return file.getvalue() + b"secret"


@pytest.mark.parametrize(
    ("mode", "file_format", "options", "suffix"),
    [
        ("RGB", "JPEG", {}, ".jpg"),
        ("RGB", "JPEG", {"progressive": True}, ".jpg"),
        ("RGB", "JPEG", {"restart_marker_blocks": 1}, ".jpg"),
        ("RGB", "JPEG", {"keep_rgb": True}, ".png"),  # Its two headers disagree on the colour space.
        ("RGB", "MPO", {"save_all": True, "append_images": [picture(1)]}, ".jpg"),
        ("L", "JPEG", {}, ".jpg"),
        ("CMYK", "JPEG", {}, ".jpg"),
        ("P", "PNG", {"transparency": 3}, ".png"),
        ("RGBA", "PNG", {}, ".png"),
        ("RGB", "BMP", {}, ".png"),
        ("RGB", "WEBP", {}, ".png"),
    ],
)
def test_metadata_goes_and_pixels_and_orientation_stay(tmp_path, mode, file_format, options, suffix):
    content = with_metadata(mode, file_format, **options)
    assert write_anonymous(content, str(tmp_path / "a")) == suffix
    bare = Image.open(tmp_path / f"a{suffix}")
    assert b"secret" not in (tmp_path / f"a{suffix}").read_bytes()
    assert dict(bare.getexif()) == ({} if file_format == "BMP" else {274: 6})
    assert not {"icc_profile", "mp"} & bare.info.keys() and bare.info.get("dpi") != (300, 300)
    assert bare.convert("RGBA").tobytes() == Image.open(io.BytesIO(content)).convert("RGBA").tobytes()


@pytest.mark.parametrize(
    "options", [{"quality": 63}, {"subsampling": 0, "progressive": True}, {"optimize": True}]
)
def test_the_header_of_a_degraded_copy_is_its_originals(tmp_path, options):
    picture(0).save(tmp_path / "a.jpg", **options)
    original, copy = (tmp_path / "a.jpg").read_bytes(), degraded_file(str(tmp_path / "a.jpg"), "noise", b"1")
    tables = original.index(b"\xff\xc4")
    assert copy[:tables] == original[:tables] and copy != original
    standard_table = b"\xff\xc4\x00\xb5\x10"
    assert (standard_table in copy) == (standard_table in original)


def test_a_copy_that_was_turned_upright_has_the_upright_hash(tmp_path):
    (tmp_path / "a.jpg").write_bytes(with_metadata("RGB", "JPEG"))
    Image.open(tmp_path / "a.jpg").transpose(Image.ROTATE_270).save(tmp_path / "b.png", exif=b"")
    turned, upright = take_fingerprint(str(tmp_path / "a.jpg")), take_fingerprint(str(tmp_path / "b.png"))
    assert turned.upright == upright.coarse != turned.coarse
