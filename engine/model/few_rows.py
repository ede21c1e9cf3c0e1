"""Linear layers for a CPU's decoding batch.

With a few rows, the BLAS library takes up to twice as long over `x @ W.T` as over the same product written `W @ x.T`.
With one row it may use one thread, unless the product is a batch with a part of `W` for each.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

_FEW = range(2, 17)


class FewRowsLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        rows, threads = input.numel() // self.in_features, torch.get_num_threads()
        if rows in _FEW:
            product = (self.weight @ input.reshape(rows, -1).T).T.contiguous()
        elif rows == 1 and threads > 1 and not self.out_features % threads:
            parts = self.weight.view(threads, -1, self.in_features).transpose(1, 2)
            product = torch.bmm(input.reshape(1, 1, -1).expand(threads, 1, -1), parts)
        else:
            return linear(input, self.weight, self.bias)
        product = product.view(*input.shape[:-1], -1)
        return product if self.bias is None else product + self.bias


def swap_linears(model: nn.Module, old: type[nn.Linear] = nn.Linear, new: type[nn.Linear] = FewRowsLinear) -> None:
    for module in model.modules():
        if type(module) is old:
            module.__class__ = new
