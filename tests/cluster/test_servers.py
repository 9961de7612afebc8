# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A real Prometheus and a real MLflow server, on loopback."""

import contextlib
import json
import sys
import urllib.parse
import urllib.request
from pathlib import Path

import yaml

from seatrial.acceptance.measurements import Rank
from seatrial.results.gauges import write_gauges
from tests.acceptance.fleet import Fleet
from tests.cluster.labs import install
from tests.ranks import Job
from tests.support import FSDP, ROOT, background, free_port, result_of, rows_of, run, serving, wait_for

MONITORING = ROOT / "4.validation_and_observability/2.prometheus-grafana"
SLOW_LLAMA = (
    FSDP,
    "--device=cpu",
    "--bf16=0",
    "--hidden_width=32",
    "--max_context_width=16",
    "--max_steps=9999",
    "--inject=slow:rank=1",
)


def get(url, **query):
    with urllib.request.urlopen(f"{url}?{urllib.parse.urlencode(query)}", timeout=30) as response:
        return response.read()


def test_prometheus_scrapes_a_live_run_and_answers_every_dashboard_query():
    install("prometheus")
    run("promtool", "check", "config", "prometheus.yml", cwd=MONITORING)
    run("promtool", "test", "rules", "alerts.test.yml", cwd=MONITORING)
    ours, theirs = free_port(), free_port()
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{ours}"]
    write_gauges(Fleet(3, 1, wrong_devices={Rank("n0001")}).accept(only=["compute"]), Path("accept.prom"))
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    queries = [target["expr"].replace("$run", ".*") for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(queries) >= 10

    job = Job(2, *SLOW_LLAMA, f"--metrics_port={ours}")
    words = ("--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{theirs}")
    try:
        with contextlib.ExitStack() as stack:
            # It stands in for node-exporter, which would serve that file as it is.
            url, _ = stack.enter_context(serving(lambda _request: (200, Path("accept.prom").read_bytes(), {})))
            config["scrape_configs"][0]["static_configs"][0]["targets"].append(url.removeprefix("http://"))
            Path("prometheus.yml").write_text(yaml.safe_dump(config))
            stack.enter_context(background("prometheus", *words, log="log"))

            def answer(query):
                return json.loads(get(f"http://127.0.0.1:{theirs}/api/v1/query", query=query))["data"]["result"]

            (straggler,) = job.while_running(lambda: answer('ALERTS{alertname="SeatrialStraggler"}'), "the alert")
            assert straggler["metric"]["rank"] == "1"
            (failed,) = wait_for(lambda: answer('ALERTS{alertname=~"Seatrial(Host|Cluster)Failed"}'), "its alert")
            assert failed["metric"]["host"] == "n0001"
            assert [query for query in queries if not answer(query)] == []
        job.signal(15).finish(143)
    finally:
        for process in job.processes:
            process.kill()


def test_an_mlflow_outage_mid_run_costs_a_warning_and_no_data():
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    server = (
        f"{sys.prefix}/bin/mlflow",
        "server",
        "--host=127.0.0.1",
        f"--port={port}",
        "--workers=1",
        "--backend-store-uri=sqlite:///server.db",
    )
    env = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}

    def logged_steps():
        run_id = json.loads(Path("out/run.json").read_text()).get("mlflow_run", {}).get("id")
        history = json.loads(
            get(f"{url}/api/2.0/mlflow/metrics/get-history", run_id=run_id, metric_key="loss", max_results=9999)
        )
        return sorted({int(metric["step"]) for metric in history.get("metrics", ())})

    with background(*server, log="log", env=env):
        wait_for(lambda: get(f"{url}/health"), "the server", pause=0.5)
        job = Job(2, *SLOW_LLAMA, "--use_mlflow", f"--tracking_uri={url}", "--output_dir=out", "--timeout=30")
        job.while_running(logged_steps, "the first metrics")
    try:
        job.await_output("cannot log to mlflow")
        during = len(rows_of("out")) + 5
        job.await_output(f"Batch {during} ")
        with background(*server, log="log", env=env):
            wait_for(lambda: during in logged_steps(), "the backlog", pause=0.5)
            job.signal(15).finish(143)
            assert logged_steps() == [row["step"] for row in rows_of("out")]
    finally:
        for process in job.processes:
            process.kill()
    assert "has caught up" in result_of("out")["by_name"]["mlflow"]["detail"]
