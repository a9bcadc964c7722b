"""A detector, quantized within a point of mAP on COCO annotations, and its boxes for one image.

python samples/detection.py hf:facebook/detr-resnet-50 coco/instances.json street.jpg

The model may also be a bundle.
"""

import sys

import ovdeploy

model, annotations, image = sys.argv[1:]

result = ovdeploy.quantize(model, annotations, drop=0.01, output="detector.int8.ov")
print(f"{result.metric} {result.baseline:.2%} to {result.achieved:.2%}; in float: {list(result.float_layers)}")

with ovdeploy.Predictor(result.bundle) as predictor:
    found = predictor.predict(image)
for label, score, box in zip(found.labels, found.scores, found.boxes, strict=True):
    print(f"{label} ({score:.0%}) at {[round(edge) for edge in box]}")
