"""The loop of a sweep, which goes on after a seed that fails."""

import faulthandler
import sys
import traceback


def sweep(first, count, check):
    """Whether any seed failed."""
    faulthandler.enable()
    failures = 0
    for seed in range(int(first), int(first) + int(count)):
        print(f"seed {seed}", end="\r", file=sys.stderr)  # in case it ends the process
        try:
            check(seed)
        except Exception:
            failures += 1
            print(f"seed {seed} failed: {traceback.format_exc(-3)}", flush=True)
    print(f"{failures} of {count} cases failed")
    return bool(failures)
