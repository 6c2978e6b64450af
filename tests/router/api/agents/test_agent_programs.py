"""Codex and Claude Code, unchanged, hold a conversation with a scripted model on a real cluster.

Each runs with the settings that docs/agents.md shows, an empty environment and a new home folder,
in a network namespace that has only loopback.
"""

import os
import re
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.cued_model import call, cued_model
from tests.support.namespaces import in_namespaces, run_scenario
from tests.support.needs import need_program
from tests.support.programs import ROOT, Cluster, wait_for

pytestmark = pytest.mark.slow

PACKAGES = {"codex": "@openai/codex@0.177.4", "claude": "@anthropic-ai/claude-code@2.1.358"}
KEY = "a-made-up-key"
CONTEXT = 131_072  # A token of this model is one byte.
QUESTION = "When is high tide, and how high?"
FILES = {"time.txt": "High water at 14:05", "height.txt": "It reaches 4.2 metres"}
ANSWER = "At five past two, and 4.2 m."
NEXT_QUESTION, NEXT_ANSWER = "Is that enough water?", "Yes, for most boats."


def script(read):
    """Each reply needs the thought before it, and the text of the file that was read."""
    (first, first_text), (second, second_text) = FILES.items()
    thoughts = "<think>One file has the time.</think>", "<think>Now for the height.</think>"
    return [
        ([QUESTION], thoughts[0] + read(first)),
        ([thoughts[0], first_text], thoughts[1] + read(second)),
        ([*thoughts, first_text, second_text], f"<think>I have both.</think>{ANSWER}"),
        ([ANSWER, NEXT_QUESTION], NEXT_ANSWER),
    ]


def documented(language, marker):
    """The code block of docs/agents.md that has `marker`."""
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.S)
    return next(block for block in blocks if marker in block)


def codex_command(home):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(documented("toml", "model_providers"))
    codex = "codex exec --skip-git-repo-check"
    return f"{codex} '{QUESTION}'; {codex} resume --last '{NEXT_QUESTION}'"


def claude_command(home):
    settings = documented("sh", "ANTHROPIC_BASE_URL").removesuffix("claude\n")
    return f"{settings}claude --print '{QUESTION}'; claude --print --continue '{NEXT_QUESTION}'"


def converse(model, folder, program, programs):
    (home := folder / "home").mkdir()
    command = {"codex": codex_command, "claude": claude_command}[program](home)
    with Cluster(model, max_total_tokens=CONTEXT) as cluster:
        workers = [cluster.worker("prefill")], [cluster.worker("decode")]
        settings = {"port": 8000, "served_model_name": "local", "api_key": KEY}
        cluster.route(*workers, log_requests=True, hang_timeout=60, **settings).wait_until_ready()
        path = [programs, str(Path(shutil.which("node")).parent), os.defpath]
        result = subprocess.run(
            ["sh", "-ec", command],
            env={"HOME": str(home), "PATH": os.pathsep.join(path), "KVRELAY_API_KEY": KEY},
            cwd=folder / "project",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stderr
        assert result.stdout.splitlines() == [ANSWER, NEXT_ANSWER], result.stderr
        wait_for(lambda: cluster.router.log.count(": status=") >= 4, "the log", 10)
        assert re.findall(r": status=(\d+)", cluster.router.log) == ["200"] * 4
        counts = re.findall(r"prompt_tokens=(\d+) cached_tokens=(\d+)", cluster.router.log)
    for (earlier_prompt, _), (_, cached) in pairwise(counts):
        print(f"{program}: {cached} of the earlier prompt's {earlier_prompt} tokens were cached")
        assert int(cached) >= 0.9 * int(earlier_prompt)


@pytest.mark.parametrize("program", PACKAGES)
def test_an_agent_completes_tool_round_trips_from_the_cache(program, tmp_path):
    need_program("npm", "install Node.js")
    installed, project = tmp_path / "installed", tmp_path / "project"
    project.mkdir()
    for name, text in FILES.items():
        (project / name).write_text(text)
    read = {
        "codex": lambda name: call("exec_command", cmd=f"cat {name}"),
        "claude": lambda name: call("Read", file_path=str(project / name)),
    }[program]
    model = cued_model(tmp_path / "model", script(read), CONTEXT)
    install = ["npm", "install", "--no-audit", "--no-fund", "--prefix", installed]
    try:
        subprocess.run([*install, PACKAGES[program]], check=True, timeout=300)
        in_namespaces(converse, model, tmp_path, program, installed / "node_modules/.bin")
    finally:
        shutil.rmtree(installed, ignore_errors=True)  # Each takes over 300 MB.


if __name__ == "__main__":
    run_scenario(globals())
