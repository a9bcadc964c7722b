"""The options of the commands that judge against a budget, quantize and train."""

from __future__ import annotations

from typing import Annotated

from ovdeploy_cli.options import Device, LowerIsBetter, MetricName, in_panel

_BUDGET, _PLACING, _TRAINING, _TEACHER = "Budget", "Quantizers", "Training", "Distillation"


def judging(
    drop: Annotated[
        str | None, in_panel(_BUDGET, "The most to lose: 0.01 or 1% is one point, and the default.", metavar="N")
    ] = None,
    relative: Annotated[bool, in_panel(_BUDGET, "Take --drop as a share of the baseline.", "--relative")] = False,
    confidence: Annotated[
        str | None, in_panel(_BUDGET, "Let the drop's upper bound decide, such as at 0.95.", metavar="LEVEL")
    ] = None,
    metric: MetricName = None,
    lower_is_better: LowerIsBetter = False,
    timeout: Annotated[
        float | None, in_panel(_BUDGET, "Settle for the best so far after this long.", metavar="S")
    ] = None,
    device: Device = "CPU",
) -> None: ...


def placing(
    calibration_data: Annotated[
        str | None, in_panel(_PLACING, "Calibrate on these, and keep all of --data for judging.", metavar="PATH")
    ] = None,
    ignore: Annotated[
        list[str] | None, in_panel(_PLACING, "Keep a module, glob or operator type in float.", metavar="PATTERN")
    ] = None,
    quantize_postprocessing: Annotated[
        bool, in_panel(_PLACING, "Quantize box decoding and NMS too.", "--quantize-postprocessing")
    ] = False,
    target_device: Annotated[
        str | None,
        in_panel(_PLACING, "Where it will run, if not here: any, cpu, avx2, vnni, gpu or npu.", metavar="NAME"),
    ] = None,
) -> None: ...


def training(
    train_data: Annotated[
        str | None, in_panel(_TRAINING, "Samples to learn from; labels are optional.", metavar="PATH")
    ] = None,
    epochs: Annotated[int | None, in_panel(_TRAINING, "Give up after this many; 10 by default.", metavar="N")] = None,
    min_epochs: Annotated[
        int | None, in_panel(_TRAINING, "Train this many, even inside the budget.", metavar="N")
    ] = None,
    epoch_size: Annotated[int | None, in_panel(_TRAINING, "Samples in an epoch; all by default.", metavar="N")] = None,
    batch_size: Annotated[int | None, in_panel(_TRAINING, "Over all processes; 32 by default.", metavar="N")] = None,
    lr: Annotated[
        float | None, in_panel(_TRAINING, "By default it goes with the size of the weights.", metavar="RATE")
    ] = None,
    patience: Annotated[
        int | None, in_panel(_TRAINING, "Epochs without progress before the rate is halved; 3.", metavar="N")
    ] = None,
    optimizer: Annotated[str | None, in_panel(_TRAINING, "adam, sgd or file.py:factory.", metavar="NAME")] = None,
    scheduler: Annotated[
        str | None, in_panel(_TRAINING, "cosine, constant or file.py:factory.", metavar="NAME")
    ] = None,
    loss: Annotated[
        str | None, in_panel(_TRAINING, "Your own, as file.py:function(outputs, labels).", metavar="SPEC")
    ] = None,
    exit_weights: Annotated[
        str | None, in_panel(_TRAINING, "The loss's weight for each output of an early-exit network.", metavar="W,W")
    ] = None,
    policies: Annotated[
        list[str] | None,
        in_panel(
            _TRAINING, "Such as magnitude,sparsity=0.8,end-epoch=6; repeatable.", "--policy", metavar="NAME,KEY=VALUE"
        ),
    ] = None,
    augment: Annotated[str | None, in_panel(_TRAINING, "auto, none, shift or shift-flip.", metavar="NAME")] = None,
    batch_norm: Annotated[
        str | None, in_panel(_TRAINING, "frozen or adapt; frozen by default, unless masks grow.", metavar="MODE")
    ] = None,
    seed: Annotated[int | None, in_panel(_TRAINING, "Sets the order and the augmentation.", metavar="N")] = None,
    bf16: Annotated[
        bool | None, in_panel(_TRAINING, "BF16 autocast; on where the hardware has it.", "--bf16/--no-bf16")
    ] = None,
    train_device: Annotated[str | None, in_panel(_TRAINING, "torch's device: cpu or cuda.", metavar="NAME")] = None,
    checkpoints: Annotated[
        str | None, in_panel(_TRAINING, "Where the last and best checkpoints and the history go.", metavar="DIR")
    ] = None,
    save_initial: Annotated[
        str | None, in_panel(_TRAINING, "Save the weights that training starts from, for --rewind.", metavar="FILE")
    ] = None,
    distill: Annotated[
        bool, in_panel(_TEACHER, "Learn from a teacher; on by default.", "--distill/--no-distill")
    ] = True,
    teacher: Annotated[
        str | None, in_panel(_TEACHER, "Its checkpoint; by default the float model.", metavar="MODEL")
    ] = None,
    teacher_arch: Annotated[str | None, in_panel(_TEACHER, "Its architecture, as for --arch.", metavar="SPEC")] = None,
    temperature: Annotated[float | None, in_panel(_TEACHER, "Softens both models' scores; 4.", metavar="T")] = None,
    distill_weight: Annotated[
        float | None, in_panel(_TEACHER, "The weight of the teacher's loss; 1.", metavar="W")
    ] = None,
    label_weight: Annotated[
        float | None, in_panel(_TEACHER, "The weight of the labels' loss beside it; 0.1.", metavar="W")
    ] = None,
    distill_start: Annotated[
        int | None, in_panel(_TEACHER, "The first epoch with a teacher, from 0.", metavar="N")
    ] = None,
) -> None: ...
