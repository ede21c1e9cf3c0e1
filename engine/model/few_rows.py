"""Linear layers for a CPU's decoding batch.

With a few rows, the BLAS library takes up to twice as long over `x @ W.T` as over the same product written `W @ x.T`.
"""

from torch import Tensor, nn
from torch.nn.functional import linear

_FEW = range(2, 17)


class FewRowsLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if input.numel() // self.in_features not in _FEW:
            return linear(input, self.weight, self.bias)
        product = (self.weight @ input.reshape(-1, self.in_features).T).T.contiguous().view(*input.shape[:-1], -1)
        return product if self.bias is None else product + self.bias


def swap_linears(model: nn.Module, old: type[nn.Linear] = nn.Linear, new: type[nn.Linear] = FewRowsLinear) -> None:
    for module in model.modules():
        if type(module) is old:
            module.__class__ = new
