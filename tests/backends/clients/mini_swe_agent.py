"""The tiny model knows no tool named bash, so no command of its own is ever run."""

import json
import os
import tempfile
from pathlib import Path

with tempfile.TemporaryDirectory() as folder:
    os.environ["MSWEA_GLOBAL_CONFIG_DIR"] = folder
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.models.litellm_model import LitellmModel

    settings = {"system_template": "Use the shell.", "instance_template": "{{task}}", "step_limit": 2}
    agent = DefaultAgent(LitellmModel(model_name="openai/policy"), LocalEnvironment(cwd=folder), **settings)
    ending = agent.run(json.loads(Path(os.environ["SPA_RL_TASK"]).read_text())["question"])
Path(os.environ["SPA_RL_RESULT"]).write_text(json.dumps({"answer": ending["submission"]}))
