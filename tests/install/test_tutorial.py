"""The tutorial, exactly as it is written. It downloads its model."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"


def test_the_tutorials_commands_train_an_agent(tmp_path):
    page = PAGE.read_text(encoding="utf-8")
    for name, text in re.findall(r"```(?:python|toml)\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    install, *commands = re.findall(r"```bash\n(.*?)```", page, re.DOTALL)
    assert install.startswith("make install\n")  # This test runs in the environment that it has made.
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = "".join(commands)
    printed = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=variables, text=True, timeout=1200)
    print(printed)
    assert json.loads((tmp_path / "router" / "comparison.json").read_text())["uplift"]
    assert "The run has finished." in printed
