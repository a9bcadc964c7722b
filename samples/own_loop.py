"""Quantization-aware training with distillation and gradual pruning, in a loop of your own."""

import torch

import digits
import ovdeploy
from ovdeploy import training
from ovdeploy.pruning import MagnitudePruning

float_model = digits.trained()
loader = torch.utils.data.DataLoader(digits.training_set, 64, shuffle=True)

model = training.wrap(float_model, loader)
compression = training.Compression(model, [training.Distillation(float_model), MagnitudePruning(0.5, end_epoch=2)])
optimizer = torch.optim.Adam(model.parameters(), 5e-4)
updater = training.AccuracyAwareLrUpdater(torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5))
controller = training.AccuracyAwareController(model, updater, compression=compression, aim=0.005)

for epoch in range(5):
    compression.epoch_begin(epoch)
    for images, labels in loader:
        compression.batch_begin()
        loss = compression.before_backward(torch.nn.functional.cross_entropy(model(images), labels))
        optimizer.zero_grad()
        loss.backward()
        compression.before_step()
        optimizer.step()
        compression.batch_end()
    compression.epoch_end()
    updater.step()
    controller.observe(digits.accuracy(float_model) - digits.accuracy(model))
    if controller.done:
        break

controller.restore_best()
training.save_checkpoint(model, "digits.safetensors")
bundle = ovdeploy.export(model, output="digits.int8.ov")
print(f"{bundle}: {bundle.manifest.precision}, top1 {ovdeploy.evaluate(bundle, digits.validation).value:.2%}")
