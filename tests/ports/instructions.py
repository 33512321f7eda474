"""Counts the instructions that the Arm kernels execute for each weight, beside those of AVX2.

`make count-instructions` runs this. qemu traces one whole call on one thread, so the
counts include preparing the inputs and reading the scales, and are the same on every machine.
"""

import argparse
import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

MOST_RATIO = 2
QEMU = {
    "aarch64": ["qemu-aarch64-static", "-cpu", "neoverse-n1"],
    "x86_64": ["qemu-x86_64-static", "-cpu", "max"],
}
# A line has an address, bytes and a mnemonic. A long x86 instruction goes on in a line with no mnemonic.
INSTRUCTION = rb"0x\w+:  (?:\w+ )+ +\S"
# qemu's disassembler is too old for `sdot`, so these are its encodings: with a vector, and with one word.
SDOT = rb":  (?:4e[89]\w9[4-7]|4f[89ab]\we[0-38-b])\w\w "
ROWS, COLUMNS, KEYS, HEAD_SIZE, PROMPT = 192, 2048, 1024, 128, 48
FLOATS = ("float32", "bfloat16", "float16")
# These are each code's usual scales, group and use of zeros.
CODES = {"int8": "bfloat16,64,0", "int4": "bfloat16,32,1", "fp8": "float32,128,0", "fp4": "uint8,32,0"}


@dataclass
class Case:
    name: str
    call: str
    products: int
    is_decode: bool = True
    needs_sdot: bool = False


def weight(kind, rows):
    return f"{kind},{rows},{CODES.get(kind, '')}"


def linear(kind, tokens=1, rows=ROWS):
    call = (
        f"project input=float32,{tokens},{COLUMNS} weights={weight(kind, rows)} "
        f"outputs=float32,{tokens},{rows}"
    )
    name = f"Linear, {kind}" if tokens == 1 else f"Prefill of {tokens} rows, {kind}"
    needs_sdot = kind in ("int8", "int4", "fp4")
    return Case(name, call, tokens * rows * COLUMNS, is_decode=tokens == 1, needs_sdot=needs_sdot)


def latent_product(kind, heads=4, width=512):
    call = (
        f"multiply_heads input=float32,1,1,{heads},{HEAD_SIZE} width={width} "
        f"weight={weight(kind, heads * HEAD_SIZE)} output=float32,{heads},{width}"
    )
    return Case(f"Absorbed latent product, {kind}", call, heads * HEAD_SIZE * width)


def value_product(kind, heads=4, depth=512):
    call = (
        f"multiply_heads input=float32,1,1,{heads},{depth} width={HEAD_SIZE} transposed=1 "
        f"weight={weight(kind, heads * HEAD_SIZE)} output=float32,{heads},{HEAD_SIZE}"
    )
    return Case(f"Latents to values, {kind}", call, heads * HEAD_SIZE * depth)


def attention(dtype, heads):
    cache = f"{dtype},1,{KEYS},1,{HEAD_SIZE}"
    call = (
        f"attend query=float32,1,1,{heads},{HEAD_SIZE} key={cache} value={cache} "
        f"output=float32,{heads},{HEAD_SIZE} causal=1 scale=1"
    )
    return Case(f"Attention, {heads}:1 heads, {dtype}", call, heads * 2 * KEYS * HEAD_SIZE)


CASES = [
    *(linear(kind) for kind in (*FLOATS, *CODES)),
    *(latent_product(kind) for kind in (*FLOATS, *CODES)),
    *(value_product(kind) for kind in (*FLOATS, *CODES)),
    *(attention(dtype, heads) for heads in (1, 4) for dtype in FLOATS),
    *(linear(kind, PROMPT, 48) for kind in ("bfloat16", "int8", "int4", "fp4")),
]


def trace(build, machine, case):
    """Count the instructions that run, and how many of them are `sdot`."""
    logging = ["-d", "in_asm,exec,nochain", "-D", "/dev/stdout"]
    log = subprocess.check_output([*QEMU[machine], *logging, build / machine / "launch", *case.call.split()])
    # qemu lists a block of code once, just before its first run, and names it by one address at each run.
    listings = {
        block: listing for listing, block in re.findall(rb"IN:.*\n((?:0x.*\n)+)\nTrace 0: (\w+)", log)
    }
    between_marks = log[log.index(b"] mark_trace\n") : log.rindex(b"] mark_trace\n")]
    runs = Counter(re.findall(rb"Trace 0: (\w+)", between_marks))
    return [
        sum(count * len(re.findall(pattern, listings[block])) for block, count in runs.items())
        for pattern in (INSTRUCTION, SDOT)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder that holds each machine's `launch`")
    parser.add_argument("--only", default="", help="a regular expression for the names of rows")
    options = parser.parse_args()

    misses = []
    print("| Instructions for 128 products | AVX2 | Arm | Ratio | `sdot` |\n| --- | --- | --- | --- | --- |")
    for case in (case for case in CASES if re.search(options.only, case.name)):
        (avx2, _), (arm, dots) = trace(options.build, "x86_64", case), trace(options.build, "aarch64", case)
        ratio, unit = arm / avx2, case.products / 128
        row = f"{case.name} | {avx2 / unit:.1f} | {arm / unit:.1f} | {ratio:.2f} | {dots / unit:.1f}"
        print(f"| {row} |", flush=True)
        lacks_sdot = case.needs_sdot and 16 * dots < case.products  # One of them makes 16 products.
        if lacks_sdot or (case.is_decode and ratio > MOST_RATIO):
            misses.append(case.name)
    if misses:
        sys.exit(f"These rows miss their target: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
