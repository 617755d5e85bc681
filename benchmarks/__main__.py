"""numgemm beside its peers. A ratio is the fastest peer's time over numgemm's: above 1 is a win."""

import argparse
import faulthandler
import os
import re
import sys
from pathlib import Path

# What holds the peers to one of numgemm's instruction sets. Each reads its variable once, as it loads.
VARIABLES = ("ONEDNN_MAX_CPU_ISA", "OPENBLAS_CORETYPE", "MKL_ENABLE_INSTRUCTIONS", "ATEN_CPU_CAPABILITY")
HELD_TO = {
    "avx2": ("AVX2", "Haswell", "AVX2", "avx2"),
    "avx_vnni": ("AVX2_VNNI", "Haswell", "AVX2_E1", "avx2"),
    "avx512": ("AVX512_CORE", "SkylakeX", "AVX512", "avx512"),
    "avx512_vnni": ("AVX512_CORE_VNNI", "SkylakeX", "AVX512_E1", "avx512"),
    "avx512_bf16": ("AVX512_CORE_BF16", "SkylakeX", "AVX512_E3", "avx512"),
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("groups", nargs="*", help="the groups to run (default: all)")
    add("-k", "--filter", default="", metavar="REGEX", help="only the cases whose name matches")
    add("--list", action="store_true", help="name the cases and stop")
    add(
        "--threads", type=lambda text: [*map(int, text.split(","))], help="such as 1,4 (default: one and all)"
    )
    add(
        "--peers",
        type=re.compile(r"\w+").findall,
        default="numpy,onednn,torch,numba,jax",
        help="'' for none (default: %(default)s)",
    )
    add("--peer-times", type=Path, metavar="FILE", help="take the peers' times from saved results")
    add("--isa", help=f"hold numgemm to this instruction set; the peers too with {', '.join(HELD_TO)}")
    add("--quick", action="store_true", help="two short rounds")
    add("--thorough", action="store_true", help="more and longer rounds")
    add("--jobs", type=int, metavar="N", help="first compile the kernels in this many processes")
    add("--json", type=Path, metavar="FILE", help="save the results, as they come")
    add("--load", type=Path, metavar="FILE", help="show saved results and run nothing")
    add("--plot", type=Path, metavar="FILE.png", help="draw the ratios")
    return parser.parse_args()


def set_environment(isa: str | None) -> None:
    # Some machines set these for old OpenBLAS builds, and they slow a current one.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    # Its idle workers spin for 2^24 cycles and not 2^28, which shortens the pause after each of its turns.
    os.environ["OPENBLAS_THREAD_TIMEOUT"] = "24"
    if isa in HELD_TO:
        os.environ.update(zip(VARIABLES, HELD_TO[isa], strict=True))


def main() -> None:
    faulthandler.enable()
    options = parse_options()
    set_environment(options.isa)
    from benchmarks.harness import plot, report, runner
    from benchmarks.harness.case import all_cases

    failures = []
    if options.load:
        setting, results = report.load(options.load)
        results = runner.select(results, options.groups, options.filter)
        print(*setting, sep="\n")
        for section in report.grouped(results, report.title).values():
            print(report.header(section[0]), *map(report.row, section), sep="\n")
    else:
        cases = runner.select(all_cases(), options.groups, options.filter)
        if options.list:
            print(*(f"{case.group}: {case.name}" for case in cases), sep="\n")
            return
        setting, results, failures = runner.run(cases, options)
    print("", *report.summary(results), sep="\n")
    if options.plot:
        plot.draw(options.plot, setting, results)
    if failures:
        sys.exit(f"Failed: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
