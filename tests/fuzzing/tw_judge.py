"""A `tw` kernel must give exactly what the model does, and refuse the shapes that NumPy refuses."""

import numpy as np
import pytest

import tilewright as tw
from fuzzing import tensor_model
from fuzzing.cases import Unsettled
from fuzzing.data import array_maker, assert_output


class Judge:
    def __init__(self, module, load):
        self.module, self.expected = module, []
        model = load(tw=tensor_model).kernel
        for arguments in module.calls(array_maker()):
            try:
                self.expected.append(_outputs(tensor_model.run(model, arguments), arguments))
            except (ValueError, IndexError):
                if not self.expected:
                    raise
                self.expected.append(tw.ShapeError)
            except Unsettled:
                if not self.expected:
                    raise
                break

    def check(self, backend, memory):
        for arguments, expected in zip(self.module.calls(array_maker(memory)), self.expected, strict=False):
            if expected is not tw.ShapeError:
                found = _outputs(backend(self.module.kernel, *arguments), arguments)
                for number, (got, want) in enumerate(zip(found, expected, strict=True)):
                    assert_output(number, got, want)
            else:
                with pytest.raises(tw.ShapeError):
                    backend(self.module.kernel, *arguments)


def _outputs(results, arguments):
    return [*results, *(x for x in arguments if isinstance(x, np.ndarray))]
