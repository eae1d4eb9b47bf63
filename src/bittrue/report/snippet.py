"""A few lines of Python that run an exported file without bittrue."""

from bittrue.graph.model import QuantizedModel

READ = """\
photo = ImageOps.exif_transpose(Image.open("photo.jpg")).convert("{mode}")
photo = ImageOps.cover(photo, ({cover_width}, {cover_height}), Image.{interpolation})
left, top = round((photo.width - {width}) / 2), round((photo.height - {height}) / 2)
pixels = np.atleast_3d(photo.crop((left, top, left + {width}, top + {height}))){order} / 255
pixels = (pixels - {mean}) / {std}
images = np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)
"""
ON_ONNXRUNTIME = """\
session = onnxruntime.InferenceSession({file!r})
(logits,) = session.run(None, {{"images": images}})
classes = json.loads(session.get_modelmeta().custom_metadata_map.get("classes", "null"))
print(classes[logits.argmax()] if classes else logits.argmax())
"""
ON_EXECUTORCH = """\
program = Runtime.get().load_program({file!r})
(logits,) = program.load_method("forward").execute([torch.from_numpy(images)])
print(int(logits.argmax()))
"""
ON_QONNX = """\
model = ModelWrapper({file!r}).transform(InferShapes())
print(execute_onnx(model, {{"images": images}})["logits"].argmax())
"""
# The imports and the last lines, for the runtimes whose files onnxruntime can't run.
RUNTIMES = {
    "executorch": ("import torch\nfrom executorch.runtime import Runtime", ON_EXECUTORCH),
    "qonnx": (
        "from qonnx.core.modelwrapper import ModelWrapper\n"
        "from qonnx.core.onnx_exec import execute_onnx\n"
        "from qonnx.transformation.infer_shapes import InferShapes",
        ON_QONNX,
    ),
}


def snippet(q: QuantizedModel, file: str) -> str:
    reading = q.preprocessing
    assert reading is not None
    imports, run = RUNTIMES.get(q.target.runtime, ("import json, onnxruntime", ON_ONNXRUNTIME))
    # The small term keeps 224 / (224 / 232) from landing below 232.
    cover = [int(side / reading.crop_pct + 1e-6) for side in reading.size]
    read = READ.format(
        mode="L" if len(reading.mean) == 1 else "RGB",
        cover_height=cover[0],
        cover_width=cover[1],
        height=reading.size[0],
        width=reading.size[1],
        interpolation=reading.interpolation.upper(),
        order="[..., ::-1]" * (reading.channel_order == "bgr"),
        mean=list(reading.mean),
        std=list(reading.std),
    )
    heading = f"{imports}\nimport numpy as np\nfrom PIL import Image, ImageOps\n"
    return "\n".join([heading, read, run.format(file=file)])
