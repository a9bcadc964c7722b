"""The options that several commands take, each declared once, and the groups that they have in the help."""

from functools import partial
from typing import Annotated

import typer

from ovdeploy_cli.options import (
    Groups,
    Option,
    fraction,
    fractions,
    key_values,
    literal,
    numbers,
    policy_specs,
    size,
    switch,
)

COMMON, OUTPUT_GROUP = "Common options", "Output and settings"

MODEL_HELP = "A bundle, or any model that export accepts. Default: the only float bundle in this folder."
Model = Annotated[str | None, typer.Argument(help=MODEL_HELP)]

DATA = Option("--data", "PATH", "Labelled validation data. Default: the path recorded in the bundle, or ./data.")
TRAIN_DATA = Option("--train-data", "PATH", "Training data; labels are optional.")
SAMPLES = Option("--samples", "N", "Use only this many samples. Default: all.", int)
SKIP_BAD = switch("--skip-bad", "Skip unreadable files instead of stopping.")
INPUT_COLUMN = Option("--input-column", "NAME", "The column of paths or texts; a pair, or features, as A,B.")
DROP = Option("--drop", "N", "The accuracy drop allowed; 0.01 or 1% is one point. Default: 0.01.", parse=fraction)
METRIC = Option(
    "--metric",
    "NAME",
    "top1, top5, f1, balanced-accuracy, miou, dice, map, map50, mask-map, psnr, ssim, delta1, r2, mse, mae, "
    "spearman, ndcg, mrr, recall, recall100, exact-match, wer, cer, "
    "agreement or file.py:function. Default: by task.",
)
LOWER_IS_BETTER = switch("--lower-is-better", "Lower values of your own metric are better.")
TIMEOUT = Option("--timeout", "S", "Stop after this many seconds, and use the best result so far.", float)
MAX_TRIALS = Option("--max-trials", "N", "Try at most this many candidates.", int)
EPOCHS = Option("--epochs", "N", "The maximum number of epochs. Default: 10.", int)
RESUME = switch("--resume", "Continue an interrupted run.")
LAUNCHER = Option("--launcher", "NAME", "How worker processes are started: local or ray.", default="local")
PRECISION = Option("--precision", "TYPE", "int8, fp16 or bf16; int4 with --weights-only.", default="int8")
FORMAT = Option("--format", "NAME", "ir, or onnx for a bundle with only model.onnx.", default="ir")
IGNORE = Option("--ignore", "PATTERN", "Keep a module, glob or operator type in float; repeatable.", list[str])
ARCH = Option(
    "--arch", "SPEC", "A checkpoint's architecture: torchvision:NAME, timm:NAME, module:factory or file.py:factory."
)
INPUT_SHAPE = Option(
    "--input-shape", "SHAPE", "Such as 1,3,224,224 or ids=?,?:int64, where ? is dynamic; one per input.", list[str]
)
DEVICE = Option("--device", "NAME", "The OpenVINO device to run on.", default="CPU")
THREADS = Option("--threads", "N", "The number of CPU threads.", int)
MODE = Option("--mode", "NAME", "Measure speed as latency or throughput.", default="latency")
INFERENCE_PRECISION = Option(
    "--inference-precision", "TYPE", "f32, f16, bf16 or auto. Default: as the bundle was validated."
)
BASELINE = Option("--baseline", "NAMES", "Also time the model in these runtimes: torch, onnxruntime.")
LAYERS = switch("--layers", "List every module, layer or tensor.")
OUTPUT = Option("--output -o", "DIR", "Where to write the bundle.")
RESULT_FILE = OUTPUT.with_help("Write the results to a .json or .csv file.", metavar="FILE")
CSV = Option("--csv", "FILE", "Write the table as CSV.")
PLOT = Option("--plot", "FILE", "Plot the table as PNG.")
NMS_THRESHOLD = Option(
    "--nms-threshold", "IOU", "NMS drops a box that overlaps a better one by more. Default: 0.65.", float
)
REPORT = Option("--report", "FILE", "Where to write the HTML report. Default: beside the bundle.")

BUDGET: Groups = {
    "Accuracy budget": [
        DROP,
        METRIC,
        switch("--relative", "Treat --drop as a fraction of the baseline."),
        Option(
            "--confidence",
            "LEVEL",
            "Default: 0.95. At 0.5, the measured drop alone decides.",
            parse=fraction,
        ),
        Option("--original", "MODEL", "The model that the budget counts from. Default: the one before any pruning."),
        LOWER_IS_BETTER,
        TIMEOUT,
        DEVICE,
    ]
}
QUANTIZATION = [
    Option("--calibration-data", "PATH", "Calibrate on this data, and keep all of --data for validation."),
    IGNORE,
    switch("--quantize-postprocessing", "Also quantize box decoding and NMS."),
    Option(
        "--target-device",
        "NAME",
        "Where it will run. any (default), cpu, avx2: 7-bit weights, safe on all x86. vnni, gpu, npu: 8-bit.",
    ),
]
TRAINING: Groups = {
    "Training": [
        TRAIN_DATA,
        EPOCHS,
        Option("--min-epochs", "N", "Train at least this many epochs, even if the budget is met.", int),
        Option("--epoch-size", "N", "Samples per epoch. Default: all.", int),
        Option("--batch-size", "N", "The total batch size over all processes. Default: 32.", int),
        Option("--lr", "RATE", "The learning rate. Default: scaled to the magnitude of the weights.", float),
        Option("--patience", "N", "Epochs without improvement before the learning rate is halved. Default: 3.", int),
        Option("--optimizer", "NAME", "adam, sgd or file.py:factory."),
        Option("--scheduler", "NAME", "cosine, constant or file.py:factory."),
        Option("--loss", "SPEC", "Your own loss, as file.py:function, called with (outputs, labels)."),
        Option("--exit-weights", "W,W", "The loss weight of each output of an early-exit network.", parse=numbers),
        Option(
            "--policy",
            "NAME,KEY=VALUE",
            "A compression policy, such as magnitude,sparsity=0.8,end-epoch=6; repeatable.",
            list[str],
            parse=policy_specs,
            keyword="policies",
        ),
        Option("--augment", "NAME", "Image augmentation: auto, none, shift or shift-flip."),
        Option(
            "--batch-norm", "MODE", "frozen or adapt. Default: frozen, except as sparsity rises and after --rewind."
        ),
        Option("--seed", "N", "The random seed for shuffling and augmentation.", int),
        switch("--bf16/--no-bf16", "Train with BF16 autocast. Default: on if the hardware supports it.", None),
        Option("--train-device", "NAME", "The torch device to train on: cpu or cuda."),
        Option("--checkpoints", "DIR", "Where to save the last and best checkpoints and the history."),
        Option("--save-initial", "FILE", "Save the initial weights, for prune --rewind."),
    ],
    "Distillation": [
        switch("--distill/--no-distill", "Train on a teacher model's outputs. Default: on.", True),
        Option("--teacher", "MODEL", "The teacher's checkpoint. Default: the float model."),
        Option("--teacher-arch", "SPEC", "The teacher's architecture, as for --arch."),
        Option("--temperature", "T", "The softmax temperature. Default: 4.", float),
        Option("--distill-weight", "W", "The weight of the distillation loss. Default: 1.", float),
        Option("--label-weight", "W", "The weight of the label loss while distilling. Default: 0.1.", float),
        Option("--distill-start", "N", "The epoch at which distillation starts, counting from 0.", int),
    ],
}
BACKEND = [
    Option("--backend", "NAME", "openvino or onnxruntime. Default: openvino."),
    Option("--providers", "NAMES", "ONNX Runtime's execution providers in order, such as CUDA,CPU."),
    Option("--graph-optimization", "LEVEL", "ONNX Runtime's optimization level: none, basic, extended or all."),
    Option(
        "--backend-option",
        "KEY=VALUE",
        "An ONNX Runtime session or provider option; repeatable.",
        list[str],
        parse=partial(key_values, "device_id=0", str),
        keyword="backend_options",
    ),
]
READING: Groups = {
    "Reading data": [
        SKIP_BAD,
        INPUT_COLUMN,
        Option("--label-column", "NAME", "The table column with the labels; several as A,B."),
        Option("--group-by", "NAME", "Keep related samples in one split: a column, such as patient, or 'folder'."),
        Option("--split", "NAME", "The split of --data to use: val, test or train. Default: val, then test."),
    ]
}
LOADING = [
    ARCH,
    Option(
        "--arch-arg",
        "KEY=VALUE",
        "An argument for the --arch factory; repeatable.",
        list[str],
        parse=partial(key_values, "num_classes=10", literal),
        keyword="arch_args",
    ),
    Option("--key", "NAME", "The checkpoint entry that holds the weights."),
    switch("--trust-pickle", "Unpickle a whole module, which runs code from the file."),
    switch("--float-weights", "Load the weights without the checkpoint's NNCF quantizers."),
]
EXPORT: Groups = {
    "Export: model": LOADING,
    "Export: inputs": [
        INPUT_SHAPE,
        Option("--example", "FILE", "Example arguments of forward(): .npy, .npz, .pt or file.py:function."),
        switch("--fixed-batch", "Fix the batch size to the example's."),
        Option("--sample-rate", "HZ", "The model takes a waveform at this rate. Default: from its config.", int),
    ],
    "Export: image preprocessing": [
        Option("--mean", "R,G,B", "The normalization mean per channel, on a 0–1 scale.", parse=numbers),
        Option("--std", "R,G,B", "The standard deviation per channel, on a 0–1 scale.", parse=numbers),
        Option("--resize", "N", "Resize the shorter side to N, or the image to HxW.", parse=size),
        Option("--crop", "N", "Centre-crop to N or HxW after resizing.", parse=size),
        Option("--interpolation", "NAME", "bilinear, bicubic, nearest or lanczos."),
        Option("--channel-order", "ORDER", "RGB or BGR, as in training."),
        Option("--pixel-range", "LOW,HIGH", "Black and white in images over 8 bits, such as 0,4095.", parse=numbers),
        switch("--letterbox/--no-letterbox", "Keep the aspect ratio, and pad with grey. Default: by decoder.", None),
        switch("--fast-decode", "Shrink large JPEGs while decoding them, which changes pixels slightly."),
        switch("--embed-preprocessing", "Take uint8 NHWC pixels, and normalize them in the graph."),
    ],
    "Export: detectors": [
        Option(
            "--decoder",
            "NAME",
            "yolov5, yolov8, yolox, end-to-end, ssd, detr, rt-detr or file.py:function. Default: by the outputs.",
        ),
        Option("--score-threshold", "SCORE", "The minimum score of a box, stored in the bundle. Default: 0.5.", float),
        NMS_THRESHOLD,
    ],
    "Export: conversion": [
        Option(
            "--task",
            "NAME",
            "What the outputs mean: classification, multi-label, regression, detection, segmentation, "
            "image-to-image, embedding, reranking, token-classification, question-answering, speech or other.",
        ),
        Option(
            "--output-range",
            "LOW,HIGH",
            "An image output's values for black and white; or 'input' for the input's, or 'depth'.",
        ),
        Option("--exit-thresholds", "P,P", "The confidence at which a sample takes each early exit.", parse=fractions),
        Option("--labels", "FILE", "Class names, one per line or as JSON."),
        switch("--softmax", "Apply softmax to the first output."),
        switch(
            "--postprocess/--no-postprocess", "Keep a torchvision detector's box decoding and NMS. Default: on.", True
        ),
        Option("--weights-dtype", "TYPE", "How weights are stored: fp32 or fp16.", default="fp32"),
        Option("--route", "NAME", "Force an exporter: legacy, dynamo, script or direct."),
    ],
}
# What every command that compresses a model ends with.
COMPRESSION: Groups = {
    **TRAINING,
    **READING,
    **EXPORT,
    OUTPUT_GROUP: [REPORT, switch("--no-report", "Write no HTML report.")],
}


def option_names(groups: Groups) -> set[str]:
    return {option.name for options in groups.values() for option in options}
