"""Finds objects in a photo with a quantised SSD detector, and draws their boxes.

    python examples/detect.py MODEL.tflite LABELS.txt [PHOTO] [--output boxes.png]

MODEL is a uint8 detector that ends in TFLite's detection post-processing, such as TensorFlow's
coco_ssd_mobilenet_v1_1.0_quant or the CPU models of github.com/google-coral/test_data.
LABELS has a class on each line.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import weldnn


def detect(model, photo, threshold):
    """The box in the photo's pixels, the class and the score of each object."""
    _, height, width, _ = model.inputs[0].shape
    outputs = list(model.run(np.asarray(photo.resize((width, height)))[None]).values())
    # TensorFlow 2 lists the same four outputs in another order.
    boxes, classes, scores, count = (
        outputs if outputs[0].ndim == 3 else [outputs[place] for place in (1, 3, 0, 2)]
    )
    for place in range(int(count[0])):
        if scores[0, place] >= threshold:
            top, left, bottom, right = boxes[0, place].clip(0, 1) * (
                photo.height,
                photo.width,
                photo.height,
                photo.width,
            )
            yield (
                [round(edge) for edge in (left, top, right, bottom)],
                int(classes[0, place]),
                scores[0, place],
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("labels", type=Path)
    parser.add_argument("photo", nargs="?", default=Path(__file__).with_name("chelsea.png"))
    parser.add_argument("--threshold", type=float, default=0.5)
    parser.add_argument("--output", help="save the photo with its boxes")
    chosen = parser.parse_args()
    labels = chosen.labels.read_text(encoding="utf-8-sig").splitlines()
    photo = ImageOps.exif_transpose(Image.open(chosen.photo)).convert("RGB")
    pen = ImageDraw.Draw(photo)
    for box, kind, score in list(detect(weldnn.load(chosen.model), photo, chosen.threshold)):
        print(f"{score:6.1%}  {labels[kind]}  at {box}")
        pen.rectangle(box, outline="yellow", width=2)
        pen.text((box[0] + 5, box[1] + 4), labels[kind], fill="yellow")
    if chosen.output:
        photo.save(chosen.output)


if __name__ == "__main__":
    main()
