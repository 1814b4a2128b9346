"""CPU time of composing and reading as a data set grows: `python benchmarks/many_images.py`."""

import argparse
import io
import tempfile
import time
from pathlib import Path

from PIL import Image

from planforge.data.formats.readers import Reader
from planforge.data.settings import DataSettings
from planforge.project.user_files import UserFiles
from planforge.project.workspace import Workspace
from planforge.shapes.signature import Signature, TensorSpec

MODEL = Signature((TensorSpec("image", "float32", ("batch", 3, 4, 4)),), ())


def write(root: Path, count: int) -> None:
    """One set of images, as class folders and as a table that names each file beside it."""
    image = io.BytesIO()
    Image.new("RGB", (4, 4)).save(image, "PNG")
    for label in range(10):
        (root / "classes" / str(label)).mkdir(parents=True)
    for index in range(count):
        (root / f"{index}.png").write_bytes(image.getvalue())
        (root / "classes" / str(index % 10) / f"{index}.png").hardlink_to(root / f"{index}.png")
    rows = "".join(f"{index}.png,{index % 10}\n" for index in range(count))
    (root / "table.csv").write_text(f"image,label\n{rows}")


def measure(root: Path, path: str, count: int) -> tuple[float, float]:
    settings, start = DataSettings(path), time.process_time()
    files = UserFiles(Workspace(root))
    ids = files.data_ids(settings)  # the part of compose that depends on the data
    files.save()
    composed = time.process_time()
    assert sum(1 for _ in Reader(settings, files.locator(ids), MODEL).read(path)) == count
    return composed - start, time.process_time() - composed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[1_000, 10_000, 100_000])
    print("| Images | Layout | Compose, s | Reading, s |\n|---|---|---|---|")
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), count)
            for path in ("classes", "table.csv"):
                compose, reading = measure(Path(folder), path, count)
                print(f"| {count:,} | {path} | {compose:.2f} | {reading:.2f} |", flush=True)


if __name__ == "__main__":
    main()
