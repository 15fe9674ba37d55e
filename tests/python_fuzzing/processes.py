"""Maps a function over items in forked processes, so that a crash or a hang costs only its own item."""

import collections
import multiprocessing
import multiprocessing.connection
import signal
from typing import NamedTuple

# A fresh process now and then frees the kernels that the last one loaded.
ITEMS_PER_PROCESS = 100


class Died(NamedTuple):
    cause: str


def isolated_map(function, items, jobs, max_seconds):
    """Yields each item with its result, or with `Died`, in any order. `max_seconds` counts processor time."""
    context, waiting, running = multiprocessing.get_context("fork"), collections.deque(items), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            size = min(ITEMS_PER_PROCESS, -(-len(waiting) // jobs))
            batch = collections.deque(waiting.popleft() for _ in range(size))
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(function, batch, writer, max_seconds), daemon=True)
            process.start()
            writer.close()
            running[reader] = process, batch
        for reader in multiprocessing.connection.wait(running):
            process, batch = running[reader]
            try:
                result = reader.recv()
            except EOFError:
                process.join()
                del running[reader]
                if batch:
                    yield batch.popleft(), Died(_cause(process.exitcode))
                    waiting.extend(batch)
            else:
                yield batch.popleft(), result


def _serve(function, batch, writer, max_seconds):
    # tvm-ffi's own handler takes seconds to print a backtrace.
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    for item in batch:
        # Nothing handles this signal, so it ends native code too.
        signal.setitimer(signal.ITIMER_PROF, max_seconds)
        writer.send(function(item))


def _cause(status):
    if status == -signal.SIGPROF:
        return "hung"
    return f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
