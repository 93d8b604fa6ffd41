"""Names what is in a photo, with timm's MobileNetV2 put together from its weights by `weldnn.Network`.

    python examples/classify.py [PHOTO]

The first run downloads 14 MB from huggingface.co. The default photo is by Stefan van der Walt (CC0).
"""

import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import weldnn

# For each stage, its count of blocks and the stride of the first.
STAGES = [(2, 2), (3, 2), (4, 2), (3, 1), (3, 2), (1, 1)]


def mobilenet_v2(weights):
    net = weldnn.Network(layout="NCHW")

    def convolve(x, conv, norm, stride=1, relu=True):
        kernel = weights[f"{conv}.weight"]
        layer = net.depthwise_conv2d if conv.endswith("dw") else net.conv2d
        x = layer(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        x = net.batch_norm(
            x, *(weights[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var"))
        )
        return net.relu6(x) if relu else x

    x = convolve(net.input("image", (1, 3, 224, 224)), "conv_stem", "bn1", stride=2)
    x = convolve(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1")
    x = convolve(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2", relu=False)
    for stage, (count, stride) in enumerate(STAGES, 1):
        for block in range(count):
            name = f"blocks.{stage}.{block}"
            y = convolve(x, f"{name}.conv_pw", f"{name}.bn1")
            y = convolve(y, f"{name}.conv_dw", f"{name}.bn2", stride=1 if block else stride)
            y = convolve(y, f"{name}.conv_pwl", f"{name}.bn3", relu=False)
            x = x + y if block else y
    x = net.global_average_pool(convolve(x, "conv_head", "bn2"))
    logits = net.fully_connected(x, weights["classifier.weight"], weights["classifier.bias"])
    net.output("probabilities", net.softmax(logits))
    return net


def read_photo(path):
    """The centre of the photo, scaled and normalised as the network was trained."""
    photo = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    pixels = np.asarray(ImageOps.crop(ImageOps.fit(photo, (256, 256)), 16)) / 255
    pixels = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return pixels.astype(np.float32).transpose(2, 0, 1)[None]


def main():
    image = read_photo(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("chelsea.png"))
    weights = load_file(hf_hub_download("timm/mobilenetv2_100.ra_in1k", "model.safetensors"))
    # timm's repository has no class names; this one lists the same 1000.
    labels = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]

    model = mobilenet_v2(weights).compile()
    probabilities = model.run(image)["probabilities"][0]
    for best in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[best]:6.1%}  {labels[str(best)]}")


if __name__ == "__main__":
    main()
