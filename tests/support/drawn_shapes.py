"""A small detector with YOLO's outputs, trained on drawn shapes: python drawn_shapes.py FOLDER"""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

NAMES = ("square", "disc", "triangle")
SIDE, STRIDES = 96, (8, 16, 32)


def draw(rng, size=(SIDE, SIDE)):
    """An image, and each shape's class and corners. Shapes lie in different quarters."""
    image = Image.fromarray(rng.integers(70, 150, (size[1], size[0], 3), np.uint8))
    pen, objects, half = ImageDraw.Draw(image), [], np.array(size) // 2
    for quarter in rng.permutation(4)[: rng.integers(1, 4)]:
        side = int(rng.uniform(0.17, 0.33) * max(size))
        x, y = (half * divmod(quarter, 2) + rng.integers(0, half - side + 1)).tolist()
        kind, colour = int(rng.integers(3)), tuple(rng.integers(170, 256, 3).tolist())
        right, bottom = x + side - 1, y + side - 1
        if kind == 2:
            pen.polygon([(x, bottom), (right, bottom), (x + side // 2, y)], colour)
        else:
            (pen.rectangle, pen.ellipse)[kind]((x, y, right, bottom), colour)
        objects.append((kind, [x, y, x + side, y + side]))
    return image, objects


def save_samples(folder, count, style="yolo"):
    """Wider or taller than the model's input, and larger, so they are letterboxed."""
    rng, coco = np.random.default_rng(1), {"images": [], "annotations": []}
    (folder / "images").mkdir(parents=True)
    for index in range(count):
        image, objects = draw(rng, [(192, 144), (120, 160)][index % 2])
        image.save(folder / "images" / f"{index}.png")
        coco["images"].append({"id": index, "file_name": f"{index}.png"})
        lines = []
        for kind, (x, y, right, bottom) in objects:
            box = [x, y, right - x, bottom - y]
            coco["annotations"].append({"image_id": index, "category_id": 7 - kind, "bbox": box})
            fractions = np.divide([(x + right) / 2, (y + bottom) / 2, *box[2:]], image.size * 2)
            lines.append(f"{kind} {' '.join(map(str, fractions))}\n")
        if style == "yolo":
            (folder / "labels").mkdir(exist_ok=True)
            (folder / "labels" / f"{index}.txt").write_text("".join(lines))
    if style == "coco":
        coco["categories"] = [{"id": 7 - kind, "name": name} for kind, name in enumerate(NAMES)]
        (folder / "instances.json").write_text(json.dumps(coco))
    return folder


def train(path, steps=350):
    import onnx
    import torch
    from torch import nn
    from torch.nn import functional

    def block(inputs, outputs, stride=1):
        convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]

    cells = [
        ((x + 0.5) * step, (y + 0.5) * step)
        for step in STRIDES
        for y in range(SIDE // step)
        for x in range(SIDE // step)
    ]
    centres = torch.tensor(cells).T

    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            fine = [*block(3, 12, 2), *block(12, 24, 2), *block(24, 32, 2), *block(32, 32)]
            coarser = (nn.Sequential(*block(32, 32, 2)) for _ in STRIDES[1:])
            self.stages = nn.ModuleList([nn.Sequential(*fine, *block(32, 32)), *coarser])
            self.sides, self.classes = (
                nn.ModuleList(nn.Conv2d(32, width, 1) for _ in STRIDES) for width in (4, len(NAMES))
            )
            for head in self.classes:
                nn.init.constant_(head.bias, -4)

        def raw(self, x):
            maps = [x := stage(x) for stage in self.stages]
            sides, logits = (
                torch.cat([head(m).flatten(2) for head, m in zip(heads, maps, strict=True)], 2)
                for heads in (self.sides, self.classes)
            )
            return centres - 8 * sides[:, :2], centres + 8 * sides[:, 2:], logits

        def forward(self, x):
            low, high, logits = self.raw(x)
            return torch.cat([(low + high) / 2, high - low, logits.sigmoid()], 1)

    def batch(rng):
        """The cells near a shape's centre answer for it, so there is something to suppress."""
        drawn = [draw(rng) for _ in range(12)]
        wanted = torch.zeros(len(drawn), 4 + len(NAMES), len(cells))
        for row, (_, objects) in zip(wanted, drawn, strict=True):
            for kind, box in objects:
                box = torch.tensor(box, dtype=torch.float32)[:, None]
                near = (centres - (box[:2] + box[2:]) / 2).abs().amax(0) <= 7
                near[(SIDE // STRIDES[0]) ** 2 :] = False
                row[:4, near], row[4 + kind, near] = box, 1
        pixels = torch.from_numpy(np.stack([image for image, _ in drawn])).permute(0, 3, 1, 2)
        return pixels / 255, wanted[:, :4], wanted[:, 4:]

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, rng = Detector(), np.random.default_rng(0)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.015, total_steps=steps)
    for _ in range(steps):
        pixels, boxes, classes = batch(rng)
        low, high, logits = model.raw(pixels)
        misses = (torch.cat([low, high], 1) - boxes).abs().mean(1)[classes.amax(1) > 0]
        loss = functional.binary_cross_entropy_with_logits(logits, classes, reduction="sum")
        optimizer.zero_grad()
        (loss / len(misses) + misses.mean() / 3).backward()
        optimizer.step()
        schedule.step()
    names = {"input_names": ["images"], "output_names": ["output0"]}
    axes = {name: {0: "batch"} for name in ("images", "output0")}
    example = (torch.zeros(2, 3, SIDE, SIDE),)
    torch.onnx.export(
        model.eval(), example, path, dynamo=False, opset_version=17, dynamic_axes=axes, **names
    )
    saved = onnx.load(path)
    onnx.helper.set_model_props(saved, {"task": "detect", "names": str(dict(enumerate(NAMES)))})
    onnx.save(saved, path)
    return path


if __name__ == "__main__":
    train(save_samples(Path(sys.argv[1]) / "samples", 300).parent / "detector.onnx", steps=600)
