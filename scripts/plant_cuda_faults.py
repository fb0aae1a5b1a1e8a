"""Plants faults in the CUDA binding, one at a time, and checks that the fake libraries catch each.

scripts/check_cuda && python3 scripts/plant_cuda_faults.py

It edits the source and puts it back, so run it on a tree with nothing else going on.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TEST = "cuda::mixed_and_graphed_steps_give_the_cpus_answers_at_each_precision"
# cudarc's own calls also bind the context, so leaving out brim's would change nothing.
UNBIND = "unsafe { result::ctx::set_current(std::ptr::null_mut())? };"
# What is wrong, the file, the right text and the wrong one.
FAULTS = [
    ("the grid's sizes are mixed up", "cuda.rs", "gridDimY: launch.grid[1]", "gridDimY: launch.grid[0]"),
    ("no context is current", "cuda.rs", "self.context.bind_to_thread()?;", UNBIND),
    ("a download does not wait", "cuda.rs", "Ok(self.stream.synchronize()?)", "Ok(())"),
    ("new memory is not zeroed", "cuda.rs", "memset_d8_async(address, 0, bytes,", "memset_d8_async(address, 0, 1,"),
    ("a launch gets no shared memory", "cuda.rs", "launch.shared_bytes as u32", "0"),
    ("the clock's events are swapped", "cuda.rs", "self.ended.record(", "self.started.record("),
    ("the FP8 scales are swapped", "cublas.rs", "Some([a_scales, b_scales])", "Some([b_scales, a_scales])"),
]


def passes() -> bool:
    fakes = str(ROOT / "target/fake-cuda")
    # Each fault changes one line, so the engine and the crates above it are built incrementally.
    tree = subprocess.check_output(["cargo", "tree", "--workspace", "--invert=brim-engine", "--prefix=none"], cwd=ROOT)
    crates = {line.split()[0] for line in tree.decode().splitlines()}
    settings = ["incremental=true", "opt-level=0", "codegen-units=64"]
    quickly = [f"--config=profile.release.package.{crate}.{setting}" for crate in crates for setting in settings]
    command = ["cargo", "test", "--release", "--workspace", "--features=cuda", *quickly, "--test=brim", "--", TEST]
    variables = os.environ | {"FAKE_CUDA": fakes, "LD_LIBRARY_PATH": fakes}
    run = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    if "running 1 test" not in run.stdout:
        sys.exit(f"the test did not run:\n{run.stderr}")
    return run.returncode == 0


def is_caught(name: str, right: str, wrong: str) -> bool:
    path = ROOT / "engine/src/gpu" / name
    source = path.read_text()
    if source.count(right) != 1:
        sys.exit(f"{name} must have {right} exactly once")
    try:
        path.write_text(source.replace(right, wrong))
        return not passes()
    finally:
        path.write_text(source)


def main() -> None:
    if not passes():
        sys.exit("the test fails with no fault planted")
    missed = 0
    for what, *change in FAULTS:
        caught = is_caught(*change)
        print(f"{'caught' if caught else 'MISSED'}: {what}", flush=True)
        missed += not caught
    sys.exit(missed)


if __name__ == "__main__":
    main()
