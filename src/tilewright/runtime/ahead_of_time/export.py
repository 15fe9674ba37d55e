"""Writes one specialisation of a function as a shared library and a C header."""

from __future__ import annotations

import copy
import dataclasses
import os
import re
from pathlib import Path

from tvm_ffi.libinfo import find_dlpack_include_path

from tilewright import platforms
from tilewright.backends.c_compiler import linked_library
from tilewright.backends.code import identifier
from tilewright.backends.cpu import CpuTarget, machine
from tilewright.backends.target import Target
from tilewright.errors import ArgumentError, Error, StagingError
from tilewright.ir.program import Program, TensorInput
from tilewright.reporting.files import replace_whole
from tilewright.runtime.ahead_of_time.c_interface import CInterface
from tilewright.runtime.ahead_of_time.c_wrapper import renames, wrapper
from tilewright.runtime.lowered import Exported, Lowered
from tilewright.runtime.origin import Origin
from tilewright.runtime.recipes import Stager
from tilewright.runtime.signature import Specialisation, Staged
from tilewright.runtime.tuning import lookup, tunables
from tilewright.runtime.variant import outdated_test


def export(
    origin: Origin,
    stager: Stager,
    lowered_from: Specialisation,
    folder: str | os.PathLike[str],
    name: str | None,
) -> Exported:
    name = _checked_name((identifier(origin.name) or "kernel") if name is None else name)
    if outdated_test(lowered_from.staged)():
        raise StagingError(
            f"a value that `{origin.name}` reads has changed since it was lowered", "lower it again"
        )
    if stager.target.name == "cpu":
        stager = stager.for_target(CpuTarget(portable=machine.portable_for_this_processor()))
    stager = dataclasses.replace(stager, call=copy.copy(stager.call))
    stager.call.is_standalone = True
    staged = tunables.with_stored(origin, stager(), stager)
    _check_standalone(origin, staged.staged)
    variants = _variants(origin, staged.program, stager)
    # The last variant takes every call that the library does.
    interface = CInterface(
        name, stager.call, dataclasses.replace(staged, program=variants[-1]._staged), stager.target
    )
    library = _library(interface, stager.target, variants)
    made = Exported(Path(folder, platforms.library_name(name)), Path(folder, f"{name}.h"))
    files = {
        made.library: library,
        made.header: interface.header().encode(),
        Path(folder, "dlpack.h"): Path(find_dlpack_include_path(), "dlpack", "dlpack.h").read_bytes(),
    }
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for path, content in files.items():
            if path.name != "dlpack.h" or not path.exists():  # it may be the user's own
                replace_whole(path, content)
    except OSError as error:
        raise ArgumentError(f"cannot export `{origin.name}` to {folder}: {error.strerror}") from None
    return made


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"\w{1,64}", name, re.ASCII) or name == "dlpack":
        raise ArgumentError(
            f"a library cannot be called {name!r}", "pass a `name` of letters, digits and underscores"
        )
    return name


def _check_standalone(origin: Origin, staged: Staged) -> None:
    if staged.effects:
        raise StagingError(
            f"`{origin.name}` changes a Python object, which a library without Python cannot do",
            "write to a tensor that is an argument",
        )
    if any(guard.holds and guard.is_identity for guard in staged.conditions):
        raise StagingError(
            f"`{origin.name}` depends on which object an argument is, which a library cannot tell",
            "lower it with a separate tensor for each argument",
        )


def _for_c(program: Program) -> Program:
    """A copy for C. Unlike NumPy, C passes every dtype under its own DLPack code."""
    inputs = (
        TensorInput(x.buffer, x.buffer.dtype) if isinstance(x, TensorInput) else x for x in program.inputs
    )
    return dataclasses.replace(program.copy(), inputs=tuple(inputs))


def _variants(origin: Origin, program: Program, stager: Stager) -> list[Lowered]:
    """The passes choose code by the sizes. If that rules out other sizes, a second variant takes those."""
    own = lookup.lower(origin, _for_c(program), stager.target, Lowered)
    if own._staged.assumptions.guards == program.assumptions.guards:
        return [own]
    general = _for_c(program)
    general.assumptions.unguarded = set(general.assumptions.example)
    try:
        return [own, Lowered(general, stager.target)]
    except Error:  # such as for a tile that is bounded only by the guards
        return [own]


def _library(interface: CInterface, target: Target, variants: list[Lowered]) -> bytes:
    hidden = "-fvisibility=hidden"
    instruction_set = target.instruction_set if isinstance(target, CpuTarget) else None
    flags = ["-O2", *instruction_set.flags] if instruction_set else ["-O1"]
    units = [
        (
            lowered._generated.host_source,
            [*flags, hidden, *(f"-D{a}={b}" for a, b in renames(number).items())],
        )
        for number, lowered in enumerate(variants)
    ]
    # It checks the processor, so it must run on any.
    units.append((wrapper(interface, variants[-1]._staged, target, variants), ["-O1", hidden]))
    link = [*platforms.library_flags(interface.name), *([] if instruction_set else ["-ldl"])]
    return linked_library(units, link, instruction_set.architecture if instruction_set else "")
