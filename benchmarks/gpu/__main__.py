"""Run the GPU tests and the GPU benchmark, offline and on random weights. `make gpu` runs this.

It needs only torch, Triton, safetensors and tokenizers. If `transformers` is installed, it also compares with that.
Each part has a process and a time limit of its own, and a failure does not stop the others.
"""

import argparse
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.gpu import checks, speed, tuning
from benchmarks.gpu.bench import bench_for
from benchmarks.gpu.supervisor import Part, Recorder, run_parts
from tests.support.random_model import SHAPES

# These run once, and first. The others run for each shape.
TESTS = {
    "tests-bf16": partial(checks.small_models, torch.bfloat16),
    "tests-fp16": partial(checks.small_models, torch.float16),
    "tests-special": checks.special_models,
    "wipe": checks.wipe,
}
PARTS = TESTS | {
    "checks": checks.real_shape,
    "attention": speed.attention,
    "decode": speed.decode,
    "guards": speed.guards,
    "tuning": tuning.tuning,
    "transformers": speed.transformers,
}


def parse_options() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--shapes", nargs="*", choices=SHAPES, default=list(SHAPES), help="give none to run only the tests"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="the folder for the report and profiles")
    parser.add_argument("--part-seconds", type=float, default=450, help="the time limit of each part")
    parser.add_argument("--total-seconds", type=float, default=3300, help="the time limit of all together")
    parser.add_argument(
        "--rehearse", action="store_true", help="use Triton's interpreter and a tiny model, with no GPU"
    )
    parser.add_argument("--child", help=argparse.SUPPRESS)  # the name under which this process runs one part
    options = parser.parse_args()
    if not options.shapes and not TESTS.keys() & options.parts:
        parser.error("these parts need a shape")
    return options


def chosen_parts(options: argparse.Namespace) -> list[Part]:
    """Return the command of each chosen part."""
    command = [sys.executable, "-m", "benchmarks.gpu", "--out", str(options.out)]
    if options.rehearse:
        command.append("--rehearse")
    parts = []
    for kind in options.parts:
        shapes_by_name = {f"{kind}-{shape}": [shape] for shape in options.shapes}
        if kind in TESTS:
            shapes_by_name = {kind: []}
        for name, shapes in shapes_by_name.items():
            arguments = ["--child", name, "--parts", kind, "--shapes", *shapes]
            parts.append(Part(name, command + arguments, options.part_seconds))
    return parts


def run_child(options: argparse.Namespace) -> None:
    """Run one part in this process."""
    if options.rehearse:
        from tests.support.interpreter import use_interpreter

        use_interpreter()
    [kind] = options.parts
    bench = bench_for(next(iter(options.shapes), None), rehearses=options.rehearse)
    PARTS[kind](bench, Recorder(options.out, options.child))


def main() -> None:
    """Run the chosen parts, and exit with 1 if any did not pass."""
    options = parse_options()
    if options.child:
        run_child(options)
        return
    if options.rehearse:
        device = "Triton's interpreter, with a tiny model: the timings mean nothing"
    elif torch.cuda.is_available():
        device = torch.cuda.get_device_name()
    else:
        sys.exit("There is no CUDA device. With --rehearse the kernels run in Triton's interpreter.")
    setup = {"device": device, "torch": torch.__version__, "triton": version("triton")}
    all_passed = run_parts(chosen_parts(options), options.out, options.total_seconds, setup)
    print(f"The report is {options.out / 'report.json'}")
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    main()
