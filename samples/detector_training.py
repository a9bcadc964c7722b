"""Fine-tunes DETR in INT8 with its own loss, for a smaller input than it was trained on.

python samples/detector_training.py train/instances.json val/instances.json --size 256 --epochs 3

The images are in images/ beside each file. Stop it at any time: the same command goes on from the last epoch.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers
from PIL import Image

import ovdeploy
from ovdeploy import training

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train", type=Path)
parser.add_argument("validation", type=Path)
parser.add_argument("--model", default="facebook/detr-resnet-50")
parser.add_argument("--size", type=int, default=256)
parser.add_argument("--epochs", type=int, default=3)
arguments = parser.parse_args()
size, checkpoint = (arguments.size, arguments.size), Path("detector.safetensors")

detr = transformers.AutoModelForObjectDetection.from_pretrained(arguments.model)
processor = transformers.AutoImageProcessor.from_pretrained(arguments.model, size={"height": size[0], "width": size[1]})
coco = json.loads(arguments.train.read_bytes())


class Detector(torch.nn.Module):
    """Quantizers are tied to the operators that forward runs, so the loss is computed outside it."""

    def __init__(self):
        super().__init__()
        self.detr = detr

    def forward(self, pixel_values):
        outputs = self.detr(pixel_values)
        return {"logits": outputs.logits, "pred_boxes": outputs.pred_boxes}


def batch_of(rows):
    images = [Image.open(arguments.train.parent / "images" / row["file_name"]).convert("RGB") for row in rows]
    own = ([a for a in coco["annotations"] if a["image_id"] == row["id"]] for row in rows)
    objects = [{"image_id": row["id"], "annotations": found} for row, found in zip(rows, own, strict=True)]
    encoded = processor(images, objects, return_tensors="pt")
    return encoded["pixel_values"], encoded["labels"]


def report(title, model, output):
    options = {"mean": processor.image_mean, "std": processor.image_std, "resize": size, "decoder": "detr"}
    labels = [detr.config.id2label.get(index, "N/A") for index in range(detr.config.num_labels)]
    bundle = ovdeploy.export(model, torch.rand(1, 3, *size), output=output, labels=labels, **options)
    print(f"{title}: {bundle.manifest.precision}, mAP {ovdeploy.evaluate(bundle, arguments.validation).value:.2%}")


torch.manual_seed(0)
loader = torch.utils.data.DataLoader(coco["images"], 4, shuffle=True, collate_fn=batch_of)
if checkpoint.exists():
    model, state = training.load_checkpoint(Detector(), checkpoint)
else:
    report("float", Detector().eval(), "detector.ov")
    model, state = (
        training.wrap(Detector().eval(), [images for (images, _), _ in zip(loader, range(8), strict=False)]),
        None,
    )
    report("calibrated", model, "detector.int8.ov")

# Dropout stays off, as it disturbs a short run more than it helps.
model.eval()
optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-5)
if state:
    optimizer.load_state_dict(state["optimizer"])
    torch.set_rng_state(state["random"])

for epoch in range(state["epochs"] if state else 0, arguments.epochs):
    total = 0.0
    for images, targets in loader:
        outputs = model(images)
        loss = detr.loss_function(outputs["logits"], targets, "cpu", outputs["pred_boxes"], detr.config)[0]
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch + 1}: loss {total / len(loader):.3f}", flush=True)
    state = {"epochs": epoch + 1, "optimizer": optimizer.state_dict(), "random": torch.get_rng_state()}
    training.save_checkpoint(model, checkpoint, training_state=state)

report("trained", model, "detector.int8.ov")
