"""Read the CUDA that a kernel becomes. No GPU is needed."""

import numpy as np

import tilewright as tw


@tw.jit
def log_softmax(x):
    h = x.astype(tw.float32)
    h -= tw.max(h, axis=-1, keepdims=True)
    return (h - tw.log(tw.sum(tw.exp(h), axis=-1, keepdims=True))).astype(x.dtype)


source = log_softmax.lower(np.empty((64, 4096), np.float16), target="cuda:sm_90").source
# The prelude comes first.
print(source[source.rindex("TW_KERNEL(") :])
