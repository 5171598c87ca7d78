#!/usr/bin/env python3
"""Fuzzes the kernels with small graphs and networks, and reports which pairs of features have met.

    fuzz.py --seconds 300         on all cores, from a random seed
    fuzz.py --seed 123 --cases 1  one case again

Each result is compared element by element, in poisoned memory, and must have the same bits in a second run. Some cases
are planned as sm_80 or as sm_86. On a device such as "sm_90" the kernels are only compiled, and their machine code is
checked.
"""

import argparse
import gc
import multiprocessing
import os
import random
import time
import traceback
from contextlib import nullcontext

import torch

import fuzzing
from fuzzing.features import report

MOST_FAILURES = 20


def run_some(job):
    """Seeds that share a structure go to one process, which then has their kernels."""
    seeds, device, deadline = job
    torch.set_num_threads(1)
    done, pairs = 0, set()
    for seed in seeds:
        if time.monotonic() > deadline:
            break
        done += 1
        try:
            pairs |= fuzzing.run(seed, device)
        except Exception:
            return done, pairs, f"FAILED: --device {device} --seed {seed} --cases 1\n{traceback.format_exc(-2)}"
        finally:
            if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:  # All jobs share the GPU.
                gc.collect()
                torch.cuda.empty_cache()
    return done, pairs, None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--device", default="cuda", choices=("cuda", "cpu", "sm_80", "sm_86", "sm_89", "sm_90", "sm_120")
    )
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--cases", type=int, default=10**6, help="stop after so many, if there is time left")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="of the first case")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--pairs", action="store_true", help="list every pair that has met")
    args = parser.parse_args()
    print(f"from seed {args.seed}", flush=True)

    deadline, seeds, size = time.monotonic() + args.seconds, range(args.seed, args.seed + args.cases), fuzzing.SIZES
    starts = range(-(args.seed % size), args.cases, size)
    jobs = ((seeds[max(start, 0) : start + size], args.device, deadline) for start in starts)
    cases, failures, pairs = 0, 0, set()
    gc.freeze()
    with multiprocessing.get_context("fork").Pool(args.jobs) if args.jobs > 1 else nullcontext() as pool:
        for done, met, failure in (pool.imap if pool else map)(run_some, jobs):
            cases, pairs = cases + done, pairs | met
            if failure:
                failures += 1
                print(failure, flush=True)
            if not done or failures == MOST_FAILURES:
                break
    print(report(pairs, args.pairs), f"\n{cases} cases, {failures} failed", sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    raise SystemExit(main())
