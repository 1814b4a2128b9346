from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from planforge.data.formats.readers import Reader
from planforge.data.settings import DataSettings, ImageSettings, SetSettings
from planforge.errors import PlanforgeError
from support import reading

CNN = reading.signature(image=("N", 3, 8, 8))
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 16, 3), np.uint8)


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(PIXELS)).save(path, **options)
    return path


def pixels_of(path, model=CNN, **settings):
    [sample] = reading.read(path, model, image=ImageSettings(**{"divisor": 1, **settings}))
    return sample.feed["image"][0]


def test_crop_letterbox_and_normalization(tmp_path):
    path, centre = save(tmp_path / "a.png"), PIXELS[:, 4:12]
    assert (pixels_of(path).transpose(1, 2, 0) == centre).all()
    channels_last = reading.signature(image=("N", 8, 8, 3))
    normalized = pixels_of(
        path, channels_last, channels="bgr", divisor=255, mean=[0, 1, 2], std=[4]
    )
    np.testing.assert_allclose(normalized, (centre[..., ::-1] / 255 - [0, 1, 2]) / 4, atol=1e-6)
    free = reading.signature(image=("N", "H", "W", 3))
    boxed = pixels_of(path, free, size=[16, 16], fit="letterbox", pad_value=7)
    assert (boxed[4:12] == PIXELS).all()
    assert (boxed[:4] == 7).all()
    resized = np.asarray(Image.fromarray(PIXELS).resize((32, 16), Image.Resampling.BILINEAR))
    np.testing.assert_allclose(
        pixels_of(path, channels_last, resize=16), resized[4:12, 12:20], atol=1
    )


def test_rotated_grey_and_transparent_images_give_what_a_viewer_shows(tmp_path):
    image, exif = Image.fromarray(PIXELS), Image.Exif()
    exif[0x0112] = 6  # the camera was held upright
    clean = pixels_of(save(tmp_path / "clean.png"))
    rotated = save(tmp_path / "rotated.png", image.rotate(90, expand=True), exif=exif)
    assert (pixels_of(rotated) == clean).all()
    assert (pixels_of(save(tmp_path / "opaque.PNG", image.convert("RGBA"))) == clean).all()
    assert (pixels_of(save(tmp_path / "clear.png", Image.new("RGBA", (8, 8)))) == 255).all()
    grey = PIXELS[..., 0]
    for array in (grey, grey.astype(np.uint16) * 257):
        assert (
            pixels_of(save(tmp_path / "grey.png", Image.fromarray(array))) == grey[:, 4:12]
        ).all()


def test_a_tiff_of_floats_or_wide_integers(tmp_path):
    grey = PIXELS[..., 0]
    for array in (grey / np.float32(255), grey.astype(np.float32), grey.astype(np.int32)):
        assert (pixels_of(save(tmp_path / "a.tif", Image.fromarray(array))) == grey[:, 4:12]).all()
    with pytest.raises(PlanforgeError, match="not clear what white is"):
        pixels_of(save(tmp_path / "a.tif", Image.fromarray(grey - np.float32(128))))


def lay_out(root, names):
    for name in names.split():
        if name.endswith("/"):
            (root / name).mkdir(parents=True)
        else:
            save(root / name, format="JPEG")


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ("a/1.jpg b/ c/1.jpg", [0, 2]),
        ("__background__/1.jpg cat/1.jpg", [0, 1]),
        ("@eaDir/1.jpg a/1.jpg a/@eaDir/1.jpg/thumb.jpg b/1.jpg", [0, 1]),
        ("a/1.jfif b/1.JPG c/more/1.jpg", [0, 1, 2]),
        ("train/a/1.jpg train/b/1.jpg val/b/1.jpg", [0, 1, 1]),
        ("Train/1.jpg val/1.jpg", [None, None]),
        ("car/1.jpg train/1.jpg", [0, 1]),
        ("a/1.jpg b/1.jpg notes/about.md", [0, 1]),
        ("images/1.jpg annotations/1.xml", [None]),
    ],
)
def test_no_folder_shifts_the_classes(tmp_path, names, labels):
    lay_out(tmp_path, names)
    assert [sample.rows[0].label for sample in reading.read(tmp_path, CNN)] == labels


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a/1.jpg b/1.xyz c/1.jpg", "b holds files but no images"),
        ("train/Cat/1.jpg val/cat/1.jpg val/dog/1.jpg", "Cat and cat differ only in letter case"),
        ("train/a/1.jpg val/a/1.jpg extra/a/1.jpg", "looks like a part of a data set"),
    ],
)
def test_an_unclear_numbering_asks_for_the_classes(tmp_path, names, message):
    lay_out(tmp_path, names)
    with pytest.raises(PlanforgeError, match=f"data.classes.*{message}"):
        reading.read(tmp_path, CNN)


def test_a_class_has_one_number_in_all_sets(tmp_path):
    lay_out(tmp_path, "p/a/1.jpg p/b/1.jpg q/b/1.jpg q/c/1.jpg r/c/1.jpg")
    paths = [str(tmp_path / name) for name in "pqr"]
    reader = Reader(DataSettings(sets=SetSettings(*paths)), Path, CNN)
    assert [[s.rows[0].label for s in reader.read(p)] for p in paths] == [[0, 1], [1, 2], [2]]


@pytest.mark.parametrize(
    ("folders", "classes", "labels"),
    [
        (["cat", "dog"], [], [0, 1]),
        (["Cat", "dog"], ["dog", "cat"], [1, 0]),
        (["10", "9"], [], [10, 9]),
    ],
)
def test_subfolders_are_classes_and_stray_files_are_skipped(tmp_path, folders, classes, labels):
    for folder in folders:
        save(tmp_path / folder / "a.jpg")
        for stray in ("._a.jpg", ".DS_Store", "Thumbs.db"):
            (tmp_path / folder / stray).write_bytes(b"\0")
    save(tmp_path / "__MACOSX" / "a.jpg")
    assert [s.rows[0].label for s in reading.read(tmp_path, CNN, classes=classes)] == labels


def test_a_table_of_paths_and_labels(tmp_path):
    save(tmp_path / "images/e\u0301.png")
    (tmp_path / "labels.csv").write_bytes("File Name;Label\nimages\\é.png;5\n".encode())
    for path in (tmp_path, tmp_path / "labels.csv"):
        assert [sample.rows[0].label for sample in reading.read(path, CNN)] == [5]
    (tmp_path / "labels.csv").write_text("image,label\nimages/b.png,5\n")
    with pytest.raises(PlanforgeError, match=r"labels.csv, line 2: the image .*b.png"):
        reading.read(tmp_path, CNN)


def test_a_broken_or_huge_image_is_named(tmp_path):
    path = save(tmp_path / "cat/cut.png")
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(PlanforgeError, match=r"cat/cut.png: the image .* cannot be read"):
        reading.read(tmp_path, CNN)
    path.write_bytes(b"P6 9000 9000 255\n")
    with pytest.raises(PlanforgeError, match="over 64,000,000 pixels"):
        reading.read(tmp_path, CNN)
