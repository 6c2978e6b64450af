"""Checks that unmodified guidellm and lm-eval work against a disaggregated cluster."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import httpx

from benchmarks.harness import KVRELAY, MODEL, NO_SPECULATION, print_table, running
from kvrelay.common.machine import cache_folder

TORCH = "torch==2.13.0"
CLIENTS = ["guidellm==0.8.1", "lm-eval[api]==0.4.13", "transformers"]
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
OUTPUT_TOKENS = 16
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo"}
# The start of each lm-eval prompt. It is long enough that a prefill worker computes the prompt.
EXAMPLES = "".join(
    f"The capital of {country} is {city}.\n"
    for country, city in [("Spain", "Madrid"), ("Peru", "Lima"), ("Norway", "Oslo")] * 4
)
_TIMEOUT_S = 1800


def call(*command: object, cwd: Path | None = None, **environment: str) -> None:
    arguments = list(map(str, command))
    done = subprocess.run(
        arguments,
        cwd=cwd,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=_TIMEOUT_S,
    )
    if done.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{done.stdout[-3000:]}")


def install() -> Path:
    """Install the clients in a venv of their own, and return its bin folder."""
    venv, wanted = cache_folder() / "kvrelay" / "clients", " ".join([TORCH, *CLIENTS])
    stamp = venv / "installed"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing the clients into {venv}, which takes a few minutes once", flush=True)
        call(sys.executable, "-m", "venv", venv)
        pip = [str(venv / "bin" / "python"), "-m", "pip", "install"]
        if sys.platform == "linux":  # PyPI's torch would bring gigabytes of CUDA.
            cpu_torch = [*pip, "--no-deps", f"{TORCH}+cpu"]
            if subprocess.run([*cpu_torch, "--no-index"], capture_output=True).returncode:
                call(*cpu_torch, "--index-url", CPU_INDEX)
        call(*pip, TORCH, *CLIENTS)
        stamp.write_text(wanted)
    return venv / "bin"


def run_guidellm(programs: Path, url: str, folder: Path, route: str, count: int) -> list[str]:
    report = folder / "guidellm.json"
    options = {
        "--backend": f"kind=openai_http,target={url},request_format={route}",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": f"kind=max_requests,count={count}",
        "--data": f"kind=synthetic_text,prompt_tokens=128,output_tokens={OUTPUT_TOKENS}",
        "--output": f"kind=json,path={report}",
    }
    flags = [part for pair in options.items() for part in pair]
    call(programs / "guidellm", "run", *flags, "--disable-progress", cwd=folder)
    requests = json.loads(report.read_text())["benchmarks"][0]["requests"]
    lengths = [request["output_tokens"] for request in requests["successful"]]
    if requests["errored"] or requests["incomplete"] or lengths != [OUTPUT_TOKENS] * count:
        errors = [request["info"]["error"] for request in requests["errored"]]
        sys.exit(f"guidellm on {route}: outputs of {lengths} tokens, and errors {errors}")
    return ["guidellm", route, f"{count} of {count} requests succeeded"]


def write_tasks(folder: Path) -> dict[str, str]:
    """Write lm-eval's task files, as JSON, which is valid YAML. Return each task's metric."""
    cities = list(CAPITALS.values())
    rows = [
        {"text": f"{EXAMPLES}The capital of {country} is", "city": city, "label": label}
        for label, (country, city) in enumerate(CAPITALS.items())
    ]
    (data := folder / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "doc_to_text": "text",
    }
    choose = {
        "output_type": "multiple_choice",
        "doc_to_choice": cities,
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    generate = {
        "output_type": "generate_until",
        "doc_to_target": " {{city}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 8, "temperature": 0},
        "metric_list": [{"metric": "exact_match"}],
    }
    for name, task in (("loglikelihood", choose), ("generate", generate)):
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **task}))
    return {"loglikelihood": "acc,none", "generate": "exact_match,none"}


def run_lm_eval(programs: Path, url: str, folder: Path) -> list[list[str]]:
    metrics = write_tasks(folder)
    options = {
        "--model": "local-completions",
        "--model_args": f"model={MODEL},base_url={url}/v1/completions,max_retries=1",
        "--include_path": folder,
        "--tasks": ",".join(metrics),
        "--batch_size": 4,
        "--output_path": folder / "lm-eval",
    }
    flags = [part for pair in options.items() for part in pair]
    call(programs / "lm_eval", *flags, cwd=folder, HF_DATASETS_CACHE=str(folder / "datasets"))
    [report] = (folder / "lm-eval").rglob("results*.json")
    results = json.loads(report.read_text())["results"]
    scores = {task: results[task][metric] for task, metric in metrics.items()}
    if min(scores.values()) < 0.75:  # Misaligned logprobs would score at chance level.
        sys.exit(f"lm-eval scored {scores}, but this model knows these capitals")
    return [["lm-eval", task, f"score {score:.2f}"] for task, score in scores.items()]


def check_router(url: str) -> list[str]:
    """Exit unless the router answered only 200 and KV was moved. Clients may retry silently."""
    with httpx.Client(base_url=url, trust_env=False) as client:
        lines = client.get("/metrics").text.splitlines()
        workers = client.get("/cluster").json()["workers"]
    counts = [line.split() for line in lines if line.startswith("kvrelay_requests_total{")]
    by_status = Counter[str]()
    for name, count in counts:
        by_status[name.partition('status="')[2][:3]] += int(float(count))
    moved = sum(sum(worker["totals"]["received_tokens"].values()) for worker in workers)
    if sum(by_status.values()) != by_status["200"] or not moved:
        sys.exit(f"the router answered {dict(by_status)}, and the KV of {moved} tokens was moved")
    return ["router", "all", f"{by_status['200']} requests, all 200; KV of {moved} tokens moved"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=4, help="of guidellm, on each route")
    count = parser.parse_args().requests
    programs = install()
    serve: list[object] = [
        KVRELAY,
        "serve",
        MODEL,
        *NO_SPECULATION,
        "--max-local-prefill-tokens",
        0,
    ]
    with running(serve, "/ready") as server, tempfile.TemporaryDirectory() as name:
        rows = [
            run_guidellm(programs, server.url, Path(name), route, count)
            for route in ("/v1/chat/completions", "/v1/completions")
        ]
        rows += [*run_lm_eval(programs, server.url, Path(name)), check_router(server.url)]
    print_table(["Client", "Work", "Result"], rows)


if __name__ == "__main__":
    main()
