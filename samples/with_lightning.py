"""Quantization-aware training through a Lightning callback. It needs the lightning extra."""

import lightning
import torch

import digits
import ovdeploy
from ovdeploy import training
from ovdeploy.training.lightning import CompressionCallback

float_model = digits.trained()
loader = torch.utils.data.DataLoader(digits.training_set, 64, shuffle=True)


class Task(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = training.wrap(float_model, loader)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        before, after = ((model(batch[0]).argmax(1) == batch[1]).float() for model in (float_model, self.model))
        self.log("drop", (before - after).mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-4)


task = Task()
compression = training.Compression(task.model, [training.Quantization(), training.Distillation(float_model)])
callback = CompressionCallback(compression, monitor="drop", aim=0.005)
trainer = lightning.Trainer(max_epochs=5, callbacks=[callback], logger=False, enable_checkpointing=False)
trainer.fit(task, loader, torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*digits.validation), 256))

bundle = ovdeploy.export(task.model, output="digits.int8.ov")
print(f"{bundle}: {bundle.manifest.precision}, top1 {ovdeploy.evaluate(bundle, digits.validation).value:.2%}")
