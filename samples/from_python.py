"""The whole job from Python: train something, export it, quantize it within a point, and run it."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import ovdeploy

digits = load_digits()
images, labels = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None], torch.tensor(digits.target)

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10))
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
for rows in torch.randint(1000, (300, 64)):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
    optimizer.step()

bundle = ovdeploy.export(model, images[:1], output="digits.ov")
result = ovdeploy.quantize(bundle, (images[1000:], labels[1000:]), drop=0.01)
print(f"{result.bundle}: {result.metric} {result.baseline:.2%} to {result.achieved:.2%}")

with ovdeploy.Predictor(result.bundle) as predictor:
    print("digit", predictor(images[7:8]).argmax())
