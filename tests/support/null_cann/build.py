"""`python build.py FOLDER` makes the libraries of a null CANN for the installed `torch_npu`. Needs GCC."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

RUNTIME = Path(__file__).with_name("runtime.c")
LIBRARIES = (
    "acl_op_compiler", "acl_tdt_channel", "ascend_protobuf", "ascendcl", "atb", "fmk_parser", "ge_runner",
    "graph", "hccl", "nnopbase", "opapi",
)  # fmt: skip


def linked_names(package):
    """The functions of CANN that the wheel's libraries are linked against."""
    listing = subprocess.check_output(
        ["nm", "--dynamic", "--undefined-only", "--format=just-symbols", *package.rglob("*.so")], text=True
    )
    of_cann = re.compile(r"acl|Msprof|rt[A-Z]|Hccl|_ZNK?(2ge|3atb)|(strcpy|v?snprintf)_s$")
    return set(filter(of_cann.match, listing.split()))


def looked_up_names(package):
    """Those that it asks `dlsym` for. Each kernel comes with functions that size its workspace."""
    library = (package / "lib/libtorch_npu.so").read_bytes()
    runtime = re.findall(rb"\0([Aa]cl(?:rt|mdl|op|sys|Set|Get|Create|Destroy)\w+)(?=\0)", library)
    kernels = {re.sub(rb"Get(Max)?WorkspaceSize", b"", x) for x in re.findall(rb"aclnn[A-Z]\w+", library)}
    suffixes = b"", b"GetWorkspaceSize", b"GetMaxWorkspaceSize"
    return {name.decode() for name in [*runtime, *(kernel + end for kernel in kernels for end in suffixes)]}


def build(folder):
    package = Path(importlib.util.find_spec("torch_npu").origin).parent
    folder.mkdir(parents=True, exist_ok=True)
    # The aliases are weak, so the functions of runtime.c take their place.
    names = sorted(linked_names(package) | looked_up_names(package))
    aliases = [f'long {name}(void) __attribute__((weak, alias("succeed")));\n' for name in names]
    (folder / "empty.c").write_text("static long succeed(void) { return 0; }\n" + "".join(aliases))
    subprocess.check_call(["gcc", "-shared", "-fPIC", "-o", "libnullcann.so", RUNTIME, "empty.c"], cwd=folder)
    for name in LIBRARIES:
        (folder / f"lib{name}.so").unlink(missing_ok=True)
        (folder / f"lib{name}.so").symlink_to("libnullcann.so")


if __name__ == "__main__":
    build(Path(sys.argv[1]))
