"""Checks the shipped queries and rules in a real Prometheus, under load.

    python scripts/check_monitoring.py target/release/brim

It needs prometheus and promtool on PATH.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.parse
from pathlib import Path

from bench import CONFIGS, Bench, beside, free_port, get, serving, tenant
from upstream_rig import until

MONITORING = CONFIGS / "monitoring"
HOSTILE = ["=1+1", "<b>", "<img src=x onerror=console.error(1)>"]
NEEDS_COUNTERS = re.compile("brim_sm_occupancy_ratio|brim_power_watts|brim_energy_measured")


def check_prometheus(bench: Bench, url: str, names: list[str]) -> None:
    subprocess.run(["promtool", "check", "config", MONITORING / "prometheus.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", MONITORING / "alerts.test.yml"], check=True)
    # Routers poll for names with a colon, which Prometheus takes but its linter frowns on.
    subprocess.run(
        ["promtool", "check", "metrics"], input=get(f"{url}/metrics").replace("vllm:", "vllm_"), text=True, check=True
    )

    config = (MONITORING / "prometheus.yml").read_text().replace("127.0.0.1:8000", url.removeprefix("http://"))
    config = config.replace("alerts.yml", str(MONITORING / "alerts.yml")).replace(": 5s", ": 1s")
    command = ["prometheus", f"--config.file={bench.write('prometheus.yml', config)}"]
    command += [f"--storage.tsdb.path={bench.out / 'series'}", "--web.listen-address=127.0.0.1:{port}"]
    with serving(command, "/-/ready") as (prometheus, _):

        def series(query: str) -> list[dict[str, str]]:
            query = query.replace("$model", ".*").replace("$__rate_interval", "1m")
            found = json.loads(get(f"{prometheus}/api/v1/query?query={urllib.parse.quote(query)}"))["data"]["result"]
            return [one["metric"] for one in found if one["value"][1] != "NaN"]

        panels = json.loads((MONITORING / "grafana.json").read_text())["panels"]
        queries = [target["expr"] for panel in panels for target in panel["targets"]]
        # An alert's query has data only while it fires, so its metrics are looked for instead.
        queries += re.findall(r"brim_\w+", (MONITORING / "alerts.yml").read_text())
        deadline = time.monotonic() + 120
        while empty := [query for query in queries if not series(query) and not NEEDS_COUNTERS.search(query)]:
            assert time.monotonic() < deadline, empty
            time.sleep(1)
        assert sum(bool(series(query)) for query in queries if NEEDS_COUNTERS.search(query)) > 0
        assert {labels["tenant"] for labels in series("brim_tokens_total")} == set(names)
        rules = json.loads(get(f"{prometheus}/api/v1/rules"))["data"]["groups"][0]["rules"]
        assert rules and all(rule["health"] == "ok" for rule in rules), rules
        print(f"Prometheus has data for {sum(bool(series(query)) for query in queries)} of {len(queries)} queries")


def main(brim: str) -> None:
    config, workload = "[rates]\nprompt = 0.03\noutput = 0.12\n", "rate = 5\nseconds = 600\n"
    for number, name in enumerate(HOSTILE, 1):
        config += tenant(name, f"KEY{number}") + "max_usd_per_month = 100\n"
        workload += f'[[traffic]]\nshare = {1 / number}\napi_key_env = "KEY{number}"\nprefix_tokens = 48\n'
        workload += "prompt_tokens = { median = 40, p90 = 120 }\noutput_tokens = { median = 40, p90 = 90 }\n"
    with tempfile.TemporaryDirectory() as folder:
        bench, url = Bench(brim, Path(folder)), f"http://127.0.0.1:{free_port()}"
        flags = [f"--model={CONFIGS}/shapes/small", "--random-weights", bench.new_ledger(), f"--admin={url[7:]}"]
        with (
            bench.server(config, *flags) as api,
            beside(brim, "load", f"--url={api}", f"--workload={bench.write('load.toml', workload)}"),
        ):
            until(lambda: get(f"{url}/metrics").count("brim_tenant_tpot_seconds_count") == len(HOSTILE), "all ran", 120)
            check_prometheus(bench, url, HOSTILE)


if __name__ == "__main__":
    main(sys.argv[1])
