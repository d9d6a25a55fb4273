import json
import sys

import pytest
from launching import ROOT, run

# Neither a stock PyTorch machine nor the GPU check's pack has these.
OTHER_PACKAGES = "deepspeed spacy nltk flask".split()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_the_memory_plan_is_near_the_measured_peak_and_the_benchmark_needs_no_other_package():
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({OTHER_PACKAGES}))\n"
        "runpy.run_path('benchmarks/gpu.py', run_name='__main__')"
    )
    printed = run(
        [sys.executable, "-c", program, "--shape", "small", "--tokens", "1024", "--steps", "1"],
        cwd=ROOT,
        HF_HUB_OFFLINE=1,
    )
    lines = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    assert {line["job"]: line["plan_over_measured"] for line in lines} == pytest.approx(
        dict.fromkeys(["sft", "estimator", "ppo", "sampling"], 1), abs=0.15
    )
