"""Linear layers for a CPU's decoding batch.

With a few rows, the BLAS library takes up to twice as long over `x @ W.T` as it needs to, and with one row it uses one
thread. The same product is quicker when it is written `W @ x.T`, or as a batch of thin strips of `W`.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

# The row counts at which each form was the quickest, and the best width of a strip, on an AMD EPYC with MKL.
_TRANSPOSED, _IN_STRIPS = range(2, 6), range(1, 17)
_STRIP = 16
# With fewer inputs, the extra operations cost more than they save.
_LEAST_INPUTS = 512


class FewRowsLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        rows = input.numel() // self.in_features
        # For one row, strips only gain by using more threads.
        in_strips = rows in _IN_STRIPS and not self.out_features % _STRIP and (rows > 1 or torch.get_num_threads() > 1)
        if rows in _TRANSPOSED:
            product = (self.weight @ input.reshape(rows, -1).T).T.contiguous()
        elif in_strips:
            strips = self.weight.view(-1, _STRIP, self.in_features).mT
            product = torch.bmm(input.reshape(1, rows, -1).expand(len(strips), -1, -1), strips)
            product = product.transpose(0, 1).contiguous()
        else:
            return linear(input, self.weight, self.bias)
        product = product.view(*input.shape[:-1], -1)
        return product if self.bias is None else product + self.bias


def swap_linears(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.in_features >= _LEAST_INPUTS:
            module.__class__ = FewRowsLinear
