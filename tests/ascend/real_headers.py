"""Type-checks the kernels against Huawei's own headers, with Clang.

Usage: real_headers.py CLANG ASC_DEVKIT ASC_TOOLS, with checkouts of those two repositories.

The headers have a mode for CPU debugging. All that it lacks in public is the list of the compiler's
intrinsics, so each name that Clang misses is declared to take any arguments. That checks the
kernels' calls and the pairs of types that they cast, but not what the intrinsics are given.

The headers of the later chips also use types that only the compiler has, and never compile whole.
There, only an error in the kernels' own lines or a failed static_assert counts.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ASCEND = Path(__file__).parents[2] / "ascend"
GRAPH_ENTRIES = sorted((ASCEND / "ge/op_kernel").glob("*.cpp"))
ALL = [ASCEND / "kernels/launch.cc", *GRAPH_ENTRIES]
ON_KIRIN = [entry for entry in GRAPH_ENTRIES if "rnn" not in entry.name]
A2 = ["__NPU_ARCH__=2201", "__CCE_AICORE__=220"]
A5 = ["__NPU_ARCH__=3510", "__CCE_AICORE__=310", "__DAV_C310__"]
# The compiler builds a kernel once for each kind of core: its headers' folder, macros and entries.
CORES = {
    "910B vector": ("dav_c220", [*A2, "__DAV_VEC__"], ALL),
    "910B Cube": ("dav_c220", [*A2, "__DAV_CUBE__"], ALL),
    "950 vector": ("dav_3510", [*A5, "__DAV_VEC__"], ALL),
    "950 Cube": ("dav_3510", [*A5, "__DAV_CUBE__"], ALL),
    "Kirin X90": (
        "dav_l300",
        ["__NPU_ARCH__=3003", "__CCE_AICORE__=300", "__DAV_L300__"],
        ON_KIRIN,
    ),
    "Kirin 9030": (
        "dav_l311",
        ["__NPU_ARCH__=3113", "__CCE_AICORE__=311", "__DAV_L311__"],
        ON_KIRIN,
    ),
}
# The compiler generates what reads a graph's tiling.
ENTRIES = """#include "kernel_operator.h"
#undef REGISTER_TILING_DEFAULT
#define REGISTER_TILING_DEFAULT(type) using Tiling = type
#define GET_TILING_DATA(name, address) const Tiling name{}
"""
SERIOUS = "static_assert failed|static assertion failed|fatal error"
# The launch syntax is not C++, so a launch is checked as a plain call.
LAUNCH = [f"ONEPASS_ON_{each}(entry,cores,stream)=entry" for each in ["CORES", "AI_CORES"]]
# The intrinsics whose absence Clang reports in other words.
KNOWN = """#include "stub_def.h"
#define __schedmode__(mode)
half conv_f322f16o(float);
template <class... A> void load_cbuf_to_ca_s4(A...);
template <class... A> void load_cbuf_to_cb_s4(A...);
template <class... A> void load_cbuf_to_cb_transpose_s4(A...);
"""


def declarations(names, headers):
    """Makes each name an enumeration, an enumerator or a function, as its spelling suggests."""
    enums = {
        name: set(re.findall(rf"\b{name}::(\w+)", headers)) for name in names if name.endswith("_t")
    }
    functions = {name for name in names - set(enums) if re.search(rf"\b{name}\(", headers)}
    for name in names - set(enums) - functions:
        owner = {"PIPE": "pipe_t", "EVENT": "event_t"}.get(name.split("_")[0], "others_t")
        if not any(name in members for members in enums.values()):
            enums.setdefault(owner, set()).add(name)
    lines = [f"enum {name} : int {{{', '.join(sorted(enums[name]))}}};" for name in enums]
    lines += [f"template <class... A> int64_t {name}(A&&...);" for name in functions]
    return KNOWN + "\n".join(lines)


def check(core, clang, devkit, tools):
    chip, defines, entries = CORES[core]
    folders = ["", "include", "include/basic_api", "include/utils", "impl", "impl/basic_api"]
    includes = [ASCEND, *(Path(devkit, folder) for folder in folders)]
    includes += [Path(tools, "cpudebug", folder) for folder in ["include", "src/api_check/inc"]]
    basic = Path(devkit, "impl/basic_api")
    for folder in [basic, Path(tools, "cpudebug")]:
        if not folder.is_dir():
            sys.exit(f"{folder} is missing: give checkouts of asc-devkit and asc-tools")
    sources = [
        *basic.glob("*.h"),
        *basic.glob("utils/*.h"),
        *basic.glob(f"{chip}/**/*.h"),
        *basic.glob("reg_compute/**/*.h"),
        *Path(devkit, "impl/utils").rglob("*.h"),
        *Path(devkit, "include/basic_api").glob("*.h"),
    ]
    headers = "".join(source.read_text(errors="ignore") for source in sources)
    with tempfile.TemporaryDirectory() as folder:
        stubs = Path(folder)
        # The high-level calls, which the kernels do not make, need generated headers.
        (stubs / "kernel_operator.h").write_text(
            '#include "kernel_basic_intf.h"\n#include "utils/std/cmath.h"\n'
        )
        for empty in [stubs / "kernel_tiling/kernel_tiling.h", stubs / "acl/acl.h"]:
            empty.parent.mkdir()
            empty.touch()
        command = [clang, "-std=c++17", "-fsyntax-only", "-w", "-Wno-c++11-narrowing"]
        # A declared intrinsic returns a number, where the real one may return nothing.
        command += ["-Wno-return-type"]
        command += ["-ferror-limit=0", "-fno-spell-checking", "-include", "stub_fun.h"]
        command += [f"-D{define}" for define in ["ASCENDC_CPU_DEBUG=1", *defines, *LAUNCH]]
        command += [f"-I{include}" for include in [stubs, *includes]]
        (stubs / "all.cc").write_text(ENTRIES + "".join(f'#include "{one}"\n' for one in entries))
        command += [str(stubs / "all.cc")]
        missing = rf"^{re.escape(devkit)}.*(?:undeclared identifier|unknown type name) '(\w+)'"
        names = set()
        while True:
            (stubs / "stub_fun.h").write_text("#pragma once\n" + declarations(names, headers))
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            found = set(re.findall(missing, result.stderr, re.MULTILINE))
            if found <= names:
                break
            names |= found
    errors = re.findall(r"^.*: (?:fatal )?error: .*", result.stderr, re.MULTILINE)
    faults = [
        error
        for error in errors
        if chip == "dav_c220" or error.startswith(str(ASCEND)) or re.search(SERIOUS, error)
    ]
    print(*faults, f"{core}: {len(faults)} faults, {len(errors)} errors in all.", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(max(check(core, *sys.argv[1:]) for core in CORES) if len(sys.argv) == 4 else __doc__)
