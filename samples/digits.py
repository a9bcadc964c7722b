"""A small CNN trained on scikit-learn's handwritten digits, for the other samples to start from."""

import torch
from sklearn.datasets import load_digits
from torch import nn

_digits = load_digits()
images, labels = torch.tensor(_digits.images / 16, dtype=torch.float32)[:, None], torch.tensor(_digits.target)
training_set = torch.utils.data.TensorDataset(images[:1000], labels[:1000])
validation = (images[1000:], labels[1000:])


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)
    )


def trained() -> nn.Module:
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(1000, (300, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
    return model.eval()


@torch.no_grad()
def accuracy(model: nn.Module) -> float:
    return (model(validation[0]).argmax(1) == validation[1]).float().mean().item()
