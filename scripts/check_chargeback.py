"""Recomputes stored receipts across a price change, and validates the FOCUS export on both bases.

    python scripts/check_chargeback.py target/release/brim

FOCUS_PYTHON names a Python that can run focus_rules.py.
"""

import asyncio
import csv
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import urllib.request
from collections import Counter
from contextlib import suppress
from pathlib import Path

from bench import CONFIGS, Bench, Json, metric, show, tenant
from upstream_rig import Call, report, rows, until

RECEIPTS = 1000
RENTED = "[cost]\nusd_per_hour = 2\n[rates]\nprompt = 0.3\ncached = 0.03\noutput = 1.2\nflex_multiplier = 0.5\n"
OWNED = "[cost]\ncapital_usd = 43800\nlifetime_years = 1\nusd_per_kwh = 0.2\npue = 1.5\nhost_watts = 90\n"
OWNED += "[rates]\nprompt = 0.4\noutput = 1.5\npriority_multiplier = 2\n"
# Each config's price for an hour, a kWh and the host's watts, and its multipliers by its output rate.
DEVICE_PRICES = [(2, 0, 0), (5, 0.2 * 1.5, 90)]
MULTIPLIERS: dict[float, dict[str, float]] = {1.2: {"flex": 0.5}, 1.5: {"priority": 2}}
# The validator's own rules need these columns, which FOCUS doesn't ask of brim. They are added empty.
ASSUMED = ["InvoiceId", "CommitmentDiscountStatus"]
# It also applies rules that hold only for an issued invoice, or for prices in another currency than the bill's.
MISAPPLIED = re.compile(r"InvoiceId-C-005|PricingCurrency|CostAndUsage-D-0(4[678]|5[012456])")


def recomputed(stored: Json) -> Json:
    """Its money, from nothing but its other fields."""
    pricing, receipt = stored["pricing"], stored["usage"]["receipt"]
    seconds = receipt["device_seconds"]
    kwh = (receipt["joules"] + seconds * pricing["host_watts"]) / 3.6e6
    cost = seconds / 3600 * pricing["usd_per_hour"] + kwh * pricing["usd_per_kwh"]
    rates, tokens = pricing["rates"], pricing["charged_tokens"]
    listed = (tokens["prompt"] - tokens["cached"]) * rates["prompt"] + tokens["cached"] * rates["cached"]
    listed += tokens["output"] * rates["output"]
    money = {"cost": cost, "charge": listed / 1e6 * pricing["multiplier"]}
    for kind in ("serial", "full_batch", "saved"):
        money[f"{kind}_cost"] = cost / seconds * pricing[f"{kind}_seconds"] if seconds else 0
    return money


async def traffic(bench: Bench, url: str, tenants: str) -> None:
    """Every class, cached prompts, several choices and callers who leave. Some span the change of price."""

    def call(index: int, tokens: int) -> Call:
        body = {"prompt": [7] * 40 + [index % 200], "max_tokens": tokens, "ignore_eos": True, "stream": True}
        body |= {"service_tier": ["default", "priority", "flex"][index % 3], "n": 2 if index % 7 == 0 else 1}
        return Call(body | {"metadata": {"app": f"app;{index % 2}"}}, key=f"KEY{index % 2}")

    async def send(indices: range) -> None:
        for first in indices[::20]:
            await asyncio.gather(*(call(index, 1 + index % 5).send(url) for index in range(first, first + 20)))

    await send(range(RECEIPTS // 2))
    long = [call(3 * index + 3, 1500) for index in range(6)]
    running = [asyncio.create_task(one.send(url)) for one in long]
    while not all(one.times for one in long):
        await asyncio.sleep(0.005)
    bench.write("brim.toml", "[targets]\nttft_ms = 9000\n" + OWNED + tenants)
    os.kill(bench.pid, signal.SIGHUP)
    while metric(url, "target_seconds", "ttft") != 9:
        await asyncio.sleep(0.005)
    before = metric(url, "steps_total")
    while metric(url, "steps_total") < before + 5 and not all(task.done() for task in running):
        await asyncio.sleep(0.005)
    for task in running[::2]:
        task.cancel()
    for task in running:
        with suppress(asyncio.CancelledError):
            await task
    await send(range(RECEIPTS // 2, RECEIPTS))


def check_receipts(bench: Bench, url: str) -> None:
    count = "SELECT count(*) FROM requests"
    until(lambda: rows(bench, "brim", count)[0][0] == RECEIPTS + 6, "every request was booked")
    kinds: Counter[str] = Counter()
    worst = 0.0
    for name, key in rows(bench, "brim", "SELECT lower(hex(id)), 'KEY' || substr(tenant, -1) FROM requests"):
        request = urllib.request.Request(f"{url}/v1/receipts/{name}", headers={"authorization": f"Bearer {key}"})
        with urllib.request.urlopen(request, timeout=60) as response:
            stored = json.load(response)
        pricing, given = stored["pricing"], stored["usage"]["receipt"] | {"cost": stored["usage"]["cost"]}
        for field, usd in recomputed(stored).items():
            assert math.isclose(usd, given[field], rel_tol=1e-9), (field, usd, stored)
            worst = max(worst, abs(usd / given[field] - 1) if usd else 0)
        # Its prices must also be the configs' own, or lie between them.
        prices = (pricing["usd_per_hour"], pricing["usd_per_kwh"], pricing["host_watts"])
        assert all(old <= price <= new for price, old, new in zip(prices, *DEVICE_PRICES, strict=True)), stored
        assert pricing["multiplier"] == MULTIPLIERS[pricing["rates"]["output"]].get(stored["service_tier"], 1)
        when = ["before", "after"][DEVICE_PRICES.index(prices)] if prices in DEVICE_PRICES else "across"
        kinds.update([when, stored["outcome"], *["cached"] * (pricing["charged_tokens"]["cached"] > 0)])
    assert min(kinds["before"], kinds["after"]) >= RECEIPTS // 2, kinds
    assert 0 < kinds["across"] <= 6 and kinds["cancelled"] and kinds["cached"], kinds
    show("receipts", **kinds, worst_relative_error=worst)


def exported(bench: Bench, basis: str, total: float) -> list[dict[str, str]]:
    """It checks the sums, the times and the empty cells, which the validator lets pass."""
    command = [bench.brim, "report", f"--ledger={bench.out}/brim.db", "--format=focus", "--by=tenant,tag"]
    command += [f"--basis={basis}", "--provider=Acme, Inc.", "--account=ml-4711", "--account-name=Platform"]
    export = list(csv.DictReader(subprocess.check_output(command, text=True).splitlines()))
    assert math.isclose(sum(float(row["BilledCost"]) for row in export), total, rel_tol=1e-9)
    for row in export:
        assert (row["ProviderName"], row["BillingAccountId"]) == ("Acme, Inc.", "ml-4711")
        assert row["BillingPeriodStart"] <= row["ChargePeriodStart"] < row["ChargePeriodEnd"] <= row["BillingPeriodEnd"]
        is_usage = {"Usage": True, "Adjustment": False}[row["ChargeCategory"]]
        assert all(
            bool(row[kind + part]) == is_usage for kind in ("Consumed", "Pricing") for part in ("Quantity", "Unit")
        )
        if basis == "charge":
            assert math.isclose(float(row["ListUnitPrice"]) * float(row["PricingQuantity"]), float(row["ListCost"]))
    return export


def check_focus(bench: Bench) -> None:
    whole = report(bench, "brim")
    exports = [exported(bench, "cost", whole["total_cost"]), exported(bench, "charge", whole["requests"]["charge"])]
    # The validator must notice a file that is at fault.
    exports.append([row | {"BillingCurrency": "dollars"} for row in exports[0]])
    paths = [bench.out / f"{index}.csv" for index in range(len(exports))]
    for path, export in zip(paths, exports, strict=True):
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, [*ASSUMED, *export[0]])
            writer.writeheader()
            writer.writerows(export)
    rules = Path(__file__).with_name("focus_rules.py")
    cost, charge, faulty = json.loads(subprocess.check_output([os.environ["FOCUS_PYTHON"], rules, *paths]))
    assert not [rule for rule in cost + charge if not MISAPPLIED.match(rule)], (cost, charge)
    assert "BillingCurrency-C-000-M" in faulty, faulty
    show("focus", rows_by_cost=len(exports[0]), rows_by_charge=len(exports[1]))


def main(brim: str) -> None:
    tenants = tenant("team0", "KEY0") + tenant("team1", "KEY1")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(brim, Path(folder))
        flags = [f"--model={CONFIGS}/shapes/small", "--random-weights", bench.new_ledger()]
        with bench.server(RENTED + tenants, *flags) as url:
            asyncio.run(traffic(bench, url, tenants))
            check_receipts(bench, url)
        check_focus(bench)


if __name__ == "__main__":
    main(sys.argv[1])
