"""An operator's results and gradients must be near those of its formula in float64."""

import pytest
import torch
from support.guarded_memory import GuardedMemory, shared_with_torch
from support.pretended_gpu import send_tensors

import tilewright as tw
from fuzzing import operator_model
from fuzzing.cases import Unsettled
from fuzzing.data import array_maker

# As shares of the largest element. `COARSE` is for a matmul that rounds its input to 8 bits.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}
COARSE = 5e-2


class Judge:
    def __init__(self, module, load):
        self.module, model = module, load(ops=operator_model).kernel
        self.expected = [
            self._outputs(model, [x.double() if x.is_floating_point() else x for x in call])
            for call in self._calls(GuardedMemory("start"))
        ]
        if not all(x.abs().le(1e4).all() for outputs in self.expected for x in outputs):
            raise Unsettled

    def _calls(self, memory):
        for call in self.module.calls(array_maker(memory)):
            yield [x if torch.is_tensor(x) else shared_with_torch(x) for x in call]

    def _outputs(self, function, arguments):
        if "gradients" not in self.module.SETTINGS:
            return function(*arguments)
        leaves = [x.requires_grad_() for x in arguments if x.is_floating_point()]
        [y] = function(*arguments)
        direction = torch.randint(-4, 5, y.shape, generator=torch.Generator().manual_seed(0)).to(y.dtype) / 4
        return [y.detach(), *torch.autograd.grad(y, leaves, direction, materialize_grads=True)]

    def check(self, backend, memory):
        kernel = tw.jit(self.module.kernel)
        with pytest.MonkeyPatch.context() as patch:
            if backend.name == "emulated-cuda":
                send_tensors(patch, backend.architecture)
                memory.side = "start"  # PyTorch aligns what it allocates
            for call, expected in zip(self._calls(memory), self.expected, strict=True):
                dtype = next(x.dtype for x in call if x.is_floating_point())
                tolerance = COARSE if "coarse" in self.module.SETTINGS else TOLERANCES[dtype]
                for number, (got, want) in enumerate(zip(self._outputs(kernel, call), expected, strict=True)):
                    slack, message = (
                        tolerance * (1 + want.abs().max().item()),
                        f"output {number}: {{}}".format,
                    )
                    torch.testing.assert_close(got.double(), want, rtol=0, atol=slack, msg=message)
