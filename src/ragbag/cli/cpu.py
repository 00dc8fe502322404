"""`ragbag cpu`."""

import os
from typing import Annotated

import typer

from ragbag.cli.output import JsonFlag, print_json
from ragbag.kernels import cpu as machine

_REBUILD = "the compiler was too old; on a CPU that has it, rebuild with GCC 11 and binutils 2.36, or later"


def cpu(
    pinned: Annotated[
        bool | None,
        typer.Option(
            "--reduce-range/--no-reduce-range",
            envvar="RAGBAG_REDUCE_RANGE",
            help="As for serve.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the instruction set that was found, the one in use, reduce_range, and why."""
    found, used, supported = machine.detected_isa(), machine.active_isa(), machine.supported_isas()
    reduce_range, threads = machine.default_reduce_range(), machine.available_threads()
    left_out = machine.left_out_isas()
    isa_reason = (
        "RAGBAG_ISA asks for it"
        if os.environ.get("RAGBAG_ISA")
        else f"the best{' of this build' if left_out else ''} that this CPU has and its OS has enabled"
    )
    range_reason = _range_reason(used, reduce_range)
    if pinned is not None:
        range_reason = f"set by RAGBAG_REDUCE_RANGE or its flag; the default is {str(reduce_range).lower()}"
        reduce_range = pinned
    if as_json:
        print_json(
            {
                "detected_isa": found,
                "supported_isas": supported,
                "left_out_isas": left_out,
                "isa": used,
                "isa_reason": isa_reason,
                "reduce_range": reduce_range,
                "reduce_range_reason": range_reason,
                "threads": threads,
            }
        )
        return
    print(f"ISA found     {found} (supported: {', '.join(supported)})")
    print(f"ISA used      {used} ({isa_reason})")
    print(f"reduce_range  {str(reduce_range).lower()} ({range_reason})")
    print(f"threads       {threads} (the cores that affinity and the CPU quota allow)")
    if left_out:
        print(f"ISA left out  {', '.join(left_out)} ({_REBUILD})")


def _range_reason(isa: str, reduce_range: bool) -> str:
    if isa == "scalar":
        return f"scalar follows {'x86 without VNNI' if reduce_range else 'the other Arm kernels'}"
    if reduce_range:
        return "without VNNI, the fastest int8 multiply would saturate on full-range activations"
    return f"{isa} multiplies full-range activations exactly, at full speed"
