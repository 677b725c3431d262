"""A quarter of one 8-GPU replica: its size on disk, and the time and memory that its audit takes.

The history is simulated, with a request count for every minute. It is made once and kept in --dir. Each audit
runs in a process of its own. The baseline is `decide` alone on one core, on bundles that are already parsed.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from unittest import mock

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from sealgate.audit import audit_logs, broker_logs, decisions_in
from sealgate.audit.replay import stored_rules
from sealgate.audit.workers import worker_count
from sealgate.log.blobs import BlobStore
from sealgate.log.notes import VerifierKey
from sealgate.policy import decide
from sealgate.protocol.archive import stored_bundle
from tests.support.audit_history import History

QUARTER = 8640
TARGET_MB = 500
SHARES = (4, 2, 1)  # the sizes, as fractions of --renewals


def make_histories(folder, sizes):
    """One history, copied as it reaches each size."""
    if all((folder / str(size) / "broker.pub").exists() for size in sizes):
        return
    with (
        tempfile.TemporaryDirectory(dir=folder) as work,
        mock.patch("os.fsync", lambda _: None),
        History(Path(work), gpus=8) as history,
    ):
        server = history.boot("acme")
        server.ask()
        (rule,) = history.stored_rules("acme")[1].allow
        for renewal in range(2, max(sizes) + 1):
            for _ in range(15):
                server.serve(100)
            server.ask(lease=rule.lease_at(history.now))
            if renewal in sizes:
                shutil.rmtree(folder / str(renewal), ignore_errors=True)
                shutil.copytree(history.log_dir, folder / str(renewal) / "log")
                shutil.copy(history.key_file, folder / str(renewal))
                print(f"made {renewal:,} renewals", file=sys.stderr)


def megabytes_on_disk(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*")) / 1e6


def audit_here(folder, workers):
    began = time.perf_counter()
    key = VerifierKey.load(folder / "broker.pub")
    audit = audit_logs([folder], key, allow_simulated=True, workers=workers)
    audit.raise_for_findings()
    print(json.dumps({"seconds": time.perf_counter() - began, "confirmed": audit.replays["confirmed"]}))


def timed_audit(folder, workers):
    """Seconds, and the peak of the resident memory of all its processes together in MB."""
    command = [sys.executable, __file__, "--audit", str(folder), "--workers", str(workers)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        process, peak = psutil.Process(child.pid), 0
        while child.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in family))
            time.sleep(0.2)
        result = json.load(child.stdout)
    assert result["confirmed"] == int(folder.name)
    return result["seconds"], peak / 1e6


def first_decisions(folder, count):
    (log,) = broker_logs(folder / "log")
    return log.folder, list(islice(decisions_in(log, VerifierKey.load(folder / "broker.pub")), count))


def seconds_per_decide(folder):
    log, decisions = first_decisions(folder, 100)
    policy, _ = stored_rules(log, decisions[0].blobs["policy"], None)
    bundles = [stored_bundle(decision, BlobStore(log)) for decision in decisions]
    began = time.perf_counter()
    for bundle in bundles:
        decide(bundle, policy, at=bundle.issued_at)
    return (time.perf_counter() - began) / len(bundles)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--renewals", type=int, default=QUARTER)
    parser.add_argument("--dir", type=Path, default=Path(tempfile.gettempdir()) / "sealgate-audit-benchmark")
    parser.add_argument("--workers", type=int, default=worker_count(10**9))
    parser.add_argument("--audit", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.audit:
        audit_here(options.audit, options.workers)
        return
    if options.renewals < 8:
        parser.error("--renewals must be at least 8")
    sizes = [options.renewals // share for share in SHARES]
    options.dir.mkdir(parents=True, exist_ok=True)
    make_histories(options.dir, sizes)

    baseline = seconds_per_decide(options.dir / str(sizes[0]))
    print(f"SIMULATED evidence; {options.workers} workers. `decide` alone: {baseline * 1e3:.1f} ms")
    print("renewals  MB on disk  seconds  ms each  x decide/workers  peak MB")
    runs = []
    for size in sizes:
        folder = options.dir / str(size)
        seconds, memory = timed_audit(folder, options.workers)
        runs.append((seconds, memory, megabytes_on_disk(folder)))
        each = seconds / size
        ratio = each / (baseline / options.workers)
        print(
            f"{size:8,}  {runs[-1][2]:10.1f}  {seconds:7.1f}  {each * 1e3:7.1f}  {ratio:16.2f}  {memory:7.0f}"
        )
    (least, least_memory, _), (most, most_memory, disk) = runs[0], runs[-1]
    growth = f"{most / least:.2f} x the time, {most_memory / least_memory:.2f} x the memory"
    print(f"{SHARES[0]} times the renewals: {growth}")
    alone, _ = timed_audit(options.dir / str(sizes[0]), 1)
    print(f"{options.workers} workers are {alone / least:.2f} x as fast as one")
    print(f"A quarter: {disk * QUARTER / sizes[-1]:.0f} MB on disk (target: under {TARGET_MB})")


if __name__ == "__main__":
    main()
