"""The tutorial, exactly as it is written. It downloads its model."""

import json
import os
import re
import socket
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
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    (tmp_path / "ask.py").write_text((tmp_path / "ask.py").read_text().replace("8123", port))
    script = "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n" + "".join(commands).replace("8123", port)
    printed = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=variables, text=True, timeout=1200)
    print(printed)
    assert json.loads((tmp_path / "router" / "comparison.json").read_text())["delta"] > 0
    assert "The run has finished." in printed and printed.count(" -> ") == 4
