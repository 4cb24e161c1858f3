"""Serves a tiny checkpoint of each architecture from a whole cluster, and compares its tokens with transformers'.

It fails if an answer differs, or if a cluster ends without naming a reason. With no names, it writes the docs' table.
"""

import argparse
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from architectures.checkpoints import NAMES, save
from architectures.table import write_table
from common.config.checkpoint import fetch_checkpoint
from common.config.settings import Settings
from common.models.pretrained import quietly
from support.cluster import ALWAYS_HAND_OFF, Cluster
from triptych.check.compare import EXACT_MARGIN, compare
from triptych.check.reference import Reference
from triptych.terminal.remote import Remote

_FLAGS = ("--dtype", "float32", "--device", "cpu", "--threads", 1, "--chunk-tokens", 50, "--kv-cache-size", "64MiB")
_REFUSAL = re.compile(r"cannot serve .*?\(model type .*?\): (.*?)\. (docs/|--engine)")
_LACKING = re.compile(r"refused: .*cannot give \w+ to \S+: (.*)")


@dataclass
class Result:
    name: str
    outcome: str
    detail: str


def try_architecture(name, folder):
    try:
        with quietly():
            save(name, folder)
    except NotImplementedError as error:
        return Result(name, "untried", str(error).partition(": ")[2])
    with Cluster(folder, prints_log=False) as cluster:
        try:
            cluster.up(*_FLAGS, *ALWAYS_HAND_OFF, forked=True)
        except AssertionError:
            log = " ".join(cluster.log().split())
            refusal = _REFUSAL.search(log)
            return Result(name, "refused", refusal[1]) if refusal else Result(name, "wrong", log[-1500:])
        reference = Reference(fetch_checkpoint(Settings(model=str(folder)), weights=False), "float32", "cpu")
        verdicts = list(compare(Remote(cluster.url, None), str(folder), reference, 16, EXACT_MARGIN))
    if wrong := [each for each in verdicts if not each.passed and not _LACKING.match(each.text)]:
        return Result(name, "wrong", "; ".join(f"{each.case}: {each.text}" for each in wrong))
    inputs = [
        each.case.replace("one ", "") for each in verdicts if each.passed and each.case not in ("text", "two images")
    ]
    return Result(name, "equal", ", ".join(inputs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types; default: all")
    names, results = parser.parse_args().names, []
    torch.set_num_threads(1)
    for name in names or NAMES:
        with tempfile.TemporaryDirectory() as folder:
            results.append(result := try_architecture(name, Path(folder)))
        print(f"{result.outcome:9}{name:26}{result.detail}", flush=True)
    outcomes = [result.outcome for result in results]
    print(", ".join(f"{outcomes.count(each)} {each}" for each in ("equal", "refused", "untried", "wrong")))
    if "wrong" in outcomes:
        sys.exit(1)
    if not names:
        write_table(results)


main()
