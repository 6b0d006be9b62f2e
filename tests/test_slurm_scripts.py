"""The batch scripts in docs/training.md, run by bash with stubs for `scontrol` and the project's commands."""

import os
import re
import subprocess
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[1] / "docs/training.md").read_text("utf-8")
SCRIPTS = re.findall(r"^```sh\n(#!/bin/bash\n#SBATCH.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
ARRAY_COMMANDS = re.findall(r"^\| `(mac-splat .*?)` \| Each", PAGE, re.MULTILINE)

# It signals the batch shell, as Slurm does before the time limit, and saves if the signal is forwarded.
COMMAND_STUB = """#!/bin/bash
trap 'sleep 0.1; echo saved; exit 138' USR1
sleep 0.2
kill -USR1 $PPID
for _ in {1..100}; do sleep 0.05; done
"""


def run_script(script, stub_directory, **variables):
    stubs = {"ns-train": COMMAND_STUB, "mac-splat": COMMAND_STUB, "scontrol": '#!/bin/sh\necho "$@"\n'}
    for name, text in stubs.items():
        (stub_directory / name).write_text(text)
        (stub_directory / name).chmod(0o755)
    environment = {"PATH": f"{stub_directory}{os.pathsep}{os.environ['PATH']}"} | variables
    return subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True).stdout.splitlines()


def test_single_job_saves_and_is_requeued(tmp_path):
    assert run_script(SCRIPTS[0], tmp_path, SLURM_JOB_ID="70") == ["saved", "requeue 70"]


@pytest.mark.parametrize("subcommand", ["prepare", "study"])
def test_array_task_saves_and_requeues_only_itself(tmp_path, subcommand):
    (command,) = (command for command in ARRAY_COMMANDS if command.split()[1] == subcommand)
    script = re.sub(r"^(ns-train|mac-splat) .*", command, SCRIPTS[-1], flags=re.MULTILINE)
    variables = {"SLURM_JOB_ID": "70", "SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": "7"}
    for variant in (script, SCRIPTS[-1]):
        assert run_script(variant, tmp_path, **variables) == ["saved", "requeue 70_7"]
