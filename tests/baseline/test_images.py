import numpy as np
import pytest
from PIL import Image, ImageOps

from benchmarks.prediction import generated_images
from mumu_baseline.runtime.images import UnreadableImageError, load_image


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_rotated_image_is_seen_upright_and_boxes_go_back_to_the_stored_grid(tmp_path, orientation, suffix):
    stored, box = Image.new("RGB", (96, 64)), (8, 16, 40, 24)
    stored.paste("white", box)
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"a{suffix}"
    stored.save(path, exif=exif, **({} if suffix == ".tif" else {"quality": 100}))
    upright, geometry = load_image(path)
    stored.info["exif"] = exif.tobytes()
    seen = upright.convert("L").point(lambda level: 255 * (level > 127)).getbbox()
    assert seen == ImageOps.exif_transpose(stored).getbbox()
    unit = tuple(np.divide(seen, upright.size * 2))
    assert geometry.to_pixels(unit) == pytest.approx(box)
    assert geometry.to_unit(box) == pytest.approx(unit)


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", Image.new("L", (3, 2), 100), (100, 100, 100)),
        ("bits.png", Image.new("1", (3, 2), 1), (255, 255, 255)),
        ("clear.png", Image.new("RGBA", (3, 2), (9, 9, 9, 0)), (255, 255, 255)),
        ("solid.png", Image.new("LA", (3, 2), (9, 255)), (9, 9, 9)),
        ("cmyk.jpg", Image.new("CMYK", (3, 2), (0, 255, 255, 0)), (255, 0, 0)),
        ("deep.png", Image.new("I;16", (3, 2), 25700), (100, 100, 100)),
        ("deep.tif", Image.new("I;16B", (3, 2), 25700), (100, 100, 100)),
        ("float.tif", Image.new("F", (3, 2), 0.4), (102, 102, 102)),
        ("dot.gif", Image.new("RGB", (1, 1), (0, 0, 255)), (0, 0, 255)),
    ],
)
def test_every_mode_looks_as_in_a_viewer(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    upright, geometry = load_image(tmp_path / name)
    assert (upright.mode, geometry.width, geometry.height) == ("RGB", *image.size)
    assert upright.getpixel((0, 0)) == pytest.approx(colour, abs=2)


def test_unreadable_images_are_named(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:900])
    (tmp_path / "page.jpg").write_text("<html>404</html>")
    for name, reason in (
        ("cut.jpg", "truncated"),
        ("page.jpg", "not in a known"),
        ("gone.jpg", "No such file"),
    ):
        with pytest.raises(UnreadableImageError, match=f"{name}: .*{reason}"):
            load_image(tmp_path / name)


def test_a_large_jpeg_is_decoded_small_and_keeps_its_geometry(tmp_path):
    photo, exif = generated_images(1, 64)[0].resize((2003, 1201)), Image.Exif()
    exif[274] = 6
    photo.save(tmp_path / "large.jpg", exif=exif)
    photo.resize((1600, 1200)).save(tmp_path / "usual.jpg")
    (whole, geometry), (draft, same) = (load_image(tmp_path / "large.jpg", size) for size in (None, 200))
    assert (whole.size, draft.size, same) == ((1201, 2003), (301, 501), geometry)
    small = [np.asarray(image.resize((200, 200)), float) for image in (whole, draft)]
    assert abs(small[0] - small[1]).mean() < 1.5
    assert load_image(tmp_path / "usual.jpg", 200)[0].size == (1600, 1200)
