"""Reads a page of upright text, with a detector bundle that finds its lines and a recogniser bundle that reads them.

ovdeploy export det.onnx --mean 0.5 --std 0.5 --channel-order BGR -o det.ov
ovdeploy export rec.onnx --task text-recognition --labels characters.txt -o rec.ov
python samples/read_page.py det.ov rec.ov page.png

The detector is one like PaddleOCR's DBNet, whose mask marks the middle of each line.
"""

import sys

from PIL import Image, ImageOps
from scipy import ndimage

import ovdeploy

# The mask is trained to be smaller than the line, by this times its area over its perimeter on each side.
MARGIN = 1.6
SMALLEST_SIDE = 3


def line_boxes(mask):
    """Yield the left, top, right and bottom of each line that the mask marks."""
    for rows, columns in ndimage.find_objects(ndimage.label(mask)[0]):
        height, width = rows.stop - rows.start, columns.stop - columns.start
        if min(height, width) >= SMALLEST_SIDE:
            margin = round(MARGIN * height * width / (2 * (height + width)))
            left, top = max(columns.start - margin, 0), max(rows.start - margin, 0)
            yield left, top, min(columns.stop + margin, mask.shape[1]), min(rows.stop + margin, mask.shape[0])


def in_rows(boxes):
    """Group the boxes that stand side by side, from the top down, and each row from left to right."""
    rows = []
    for box in sorted(boxes, key=lambda box: box[1] + box[3]):
        if rows and (box[1] + box[3]) / 2 < rows[-1][0][3]:
            rows[-1].append(box)
        else:
            rows.append([box])
    return [sorted(row) for row in rows]


detector_path, recogniser_path, page_path = sys.argv[1:]
page = ImageOps.exif_transpose(Image.open(page_path))

with ovdeploy.Predictor(detector_path) as detector, ovdeploy.Predictor(recogniser_path) as recogniser:
    for row in in_rows(line_boxes(detector.predict(page).mask)):
        print(" ".join(line.text for line in recogniser.predict_many([page.crop(box) for box in row])))
