"""Prints the FOCUS 1.2 rules that each file breaks, as the FinOps Foundation's validator finds them.

    python scripts/focus_rules.py FILE...

It needs a Python of its own, 3.12 or later, with focus-validator.
"""

import contextlib
import io
import json
import logging
import sys
from pathlib import Path

import focus_validator
from focus_validator.validator import Validator

CRITERIA = "USAGE_MEASUREMENT_SUPPORTED,SUB_ACCOUNT_SUPPORTED,TAGGING_SUPPORTED,ACCOUNT_NAMING_SUPPORTED"
PRICE_LIST = ",PUBLIC_PRICE_LIST_SUPPORTED,UNIT_PRICING_SUPPORTED"


def broken(path: Path) -> list[str]:
    has_prices = "ListUnitPrice" in path.read_text().partition("\n")[0]
    # It opens its list of currencies by a relative path.
    with contextlib.chdir(Path(focus_validator.__file__).parents[1]), contextlib.redirect_stdout(io.StringIO()):
        results = Validator(
            data_filename=str(path),
            output_destination=None,
            output_type="console",
            focus_dataset="CostAndUsage",
            rules_version="1.2",
            rules_block_remote_download=True,
            applicability_criteria=CRITERIA + PRICE_LIST * has_prices,
        ).validate()
    return sorted(rule for rule, got in results.by_rule_id.items() if not (got["ok"] or got["details"].get("skipped")))


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    print(json.dumps([broken(Path(name).resolve()) for name in sys.argv[1:]]))
