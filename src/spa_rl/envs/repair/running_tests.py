"""Running an instance's tests: by SWE-bench's own script and grader where it has them, and otherwise under pytest."""

import json
import re
import shlex
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from spa_rl.envs.repair.boxes import Box, Result, must

PASSED, FAILED, SKIPPED, XFAIL = "PASSED", "FAILED", "SKIPPED", "XFAIL"
ABSENT = "ABSENT"
# pytest's own summary could be forged by printing. An exit before the end leaves no file, and so no test passed.
# The repository is off the path while the runner is imported, so that none of its files can stand in for a module.
_RUN_TESTS = """
import os, sys
path = list(sys.path)
sys.path[:] = [one for one in path if os.path.abspath(one) not in (os.getcwd(), os.path.abspath("src"))]
import json
try:
    import pytest
finally:
    sys.path[:] = path
outcomes = {}

class Outcomes:
    def pytest_runtest_logreport(self, report):
        if outcomes.get(report.nodeid) != "FAILED" and (not report.passed or report.when == "call"):
            expected = report.skipped and hasattr(report, "wasxfail")
            outcomes[report.nodeid] = "XFAIL" if expected else report.outcome.upper()

options = ["-q", "-p", "no:cacheprovider", "--continue-on-collection-errors", "--tb=line", "--rootdir=."]
pytest.main(options + sys.argv[1:], plugins=[Outcomes()])
with open("/tmp/outcomes.json", "w") as file:
    json.dump(outcomes, file)
"""
# SWE-bench's parser takes this piece of pytest's progress bar for a test's name.
_NO_TEST = re.compile(r"\[ *\d*%?\]?")


class TestRun(NamedTuple):
    result: Result
    # The status of each test that the instance lists. None if the tests did not run to their end.
    statuses: dict[str, str] | None
    # The benchmark's verdict.
    is_resolved: bool = False


def run_tests(box: Box, files: Sequence[str], seconds: float) -> tuple[Result, dict[str, str] | None]:
    """Run pytest. Also return the status of each test by its id, if pytest came to its end."""
    run = box.run(shlex.join(["python", "-c", _RUN_TESTS, *files]), seconds)
    try:
        return run, dict(json.loads(box.run("cat /tmp/outcomes.json && rm /tmp/outcomes.json", seconds).output))
    except (ValueError, TypeError):
        return run, None


def run_under_pytest(
    box: Box, files: Sequence[str], fail_to_pass: Sequence[str], pass_to_pass: Sequence[str], seconds: float
) -> TestRun:
    result, outcomes = run_tests(box, files, seconds)
    if outcomes is None:
        return TestRun(result, None)
    # A list may name a test by its id, by the id cut at its first space, or by its bare name.
    # A name without parameters stands for all the test's cases.
    by_short_name = defaultdict(list)
    for test, status in outcomes.items():
        function = test.partition("[")[0]
        for name in {test.split()[0], test.rpartition("::")[2], function, function.rpartition("::")[2]}:
            by_short_name[name].append(status)
    statuses = {}
    for name in [name for name in (*fail_to_pass, *pass_to_pass) if is_a_test(name)]:
        found = [outcomes[name]] if name in outcomes else by_short_name.get(name, [ABSENT])
        statuses[name] = min(found, key=[ABSENT, FAILED, SKIPPED, XFAIL, PASSED].index)
    is_resolved = not {ABSENT, FAILED} & set(statuses.values()) and SKIPPED not in map(statuses.get, fail_to_pass)
    return TestRun(result, statuses, is_resolved)


def is_a_test(name: str) -> bool:
    return not _NO_TEST.fullmatch(name)


def run_as_swe_bench(box: Box, instance: Mapping[str, Any], seconds: float) -> TestRun:
    from swebench.harness.grading import get_eval_report, get_logs_eval
    from swebench.harness.utils import make_test_spec

    spec = make_test_spec(dict(instance))
    must(box, "cat > /tmp/eval.sh", spec.eval_script.encode())
    result = box.run("bash /tmp/eval.sh", seconds, most_bytes=256 << 20)
    with tempfile.NamedTemporaryFile("w", errors="replace") as log:
        log.write(result.text)
        log.flush()
        parsed, has_run = get_logs_eval(spec, log.name)
        prediction = {"instance_id": spec.instance_id, "model_patch": ""}
        report = get_eval_report(spec, prediction, log.name, include_tests_status=True)[spec.instance_id]
    if not has_run:
        return TestRun(result, None)
    statuses: dict[str, str] = {}
    for verdicts in report["tests_status"].values():
        statuses |= {name: parsed.get(name, PASSED) for name in verdicts["success"]}
        statuses |= dict.fromkeys(verdicts["failure"], FAILED)
    return TestRun(result, statuses, report["resolved"])
