import pytest
import torch

import ovdeploy


class BranchesOnACopy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(4, 2)

    def forward(self, x):
        is_missing = self.head.bias.new_tensor(x) == -999
        return self.head(x * 0 if is_missing.any() else x)


def test_a_branch_on_a_copy_of_the_input_is_kept_or_refused():
    model, x = BranchesOnACopy().eval(), torch.tensor([[-999.0, 1, 2, 3]])
    try:
        bundle = ovdeploy.export(model, torch.rand(2, 4), task="regression")
    except ovdeploy.ExportError as error:
        assert "Python reads" in str(error)
    else:
        assert ovdeploy.Predictor(bundle)(x.numpy())[0] == pytest.approx(model.head.bias.detach().numpy())
