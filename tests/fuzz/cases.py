"""Mutated inputs, each read under a cap on memory and time. It may be refused, and nothing worse.

A reader gets a few seeded cases. With FUZZ_SECONDS it gets new ones for that much processor time,
from FUZZ_SEED onward.
"""

import copy
import itertools
import math
import os
import random
import resource
import signal
import time
import traceback
from contextlib import contextmanager

import psutil

from fedpriv.errors import FedprivError

CASE_SECONDS, CASE_BYTES = 20, 2 << 30

NUMBERS = [0, 1, 2, 3, -1, 7, 1000, 10**6, 10**9, 10**30, 0.001, 0.05, 0.5, 0.999999, 1.0, 1e-9]
NUMBERS += [1e-12, 1e-300, 1e38, 1e300, math.nan, math.inf]
WORDS = ["none", "client", "person", "central", "distributed", "adaptive", "fedprox", "lora"]
WORDS += ["full", "causal-lm", "scores", "statistics", "utf-16", "hex", "a:b", "a"]
WORDS += ["", "\0", "../x", "~nobody-here", "\x1b[2J", "\ud83d", "é" * 5000]
OTHERS = [None, True, [], [0, 1, 2], ["a", "a"], [[]], {}, {"0": 1}, {"9": 10**9}]
OTHERS += [{str(size): 1 for size in range(1, 1000)}, [0.5] * 5000]


def odd(luck):
    return copy.deepcopy(luck.choice(luck.choice([NUMBERS, NUMBERS, WORDS, OTHERS])))


def mangled(content, luck):
    """Bytes with a few pieces replaced."""
    content = bytearray(content)
    for _ in range(luck.randint(1, 3)):
        at, piece = luck.randrange(len(content) + 1), ascii(odd(luck)).encode()
        new = luck.choice([piece, luck.randbytes(1), luck.randbytes(2), b"[" * 999, b""])
        content[at : at + luck.choice([len(new), luck.randrange(8)])] = new
    return bytes(content)


def mutated(tree, luck, more_keys=()):
    """A JSON value with some of its parts, or of the dotted `more_keys`, replaced or removed."""
    root = {"": copy.deepcopy(tree)}
    for _ in range(luck.randint(1, 3)):
        table, key = root, ""
        if more_keys and luck.random() < 0.6:
            for name in luck.choice(more_keys).split("."):
                if isinstance(table.setdefault(key, {}), dict):
                    table, key = table[key], name
        else:
            while isinstance(inner := table[key], dict | list) and inner and luck.random() < 0.93:
                keys = list(inner) if isinstance(inner, dict) else range(len(inner))
                table, key = inner, luck.choice(keys)
        table[key] = odd(luck)
        if table is not root and luck.random() < 0.1:
            del table[key]
    return root[""]


class TooSlow(BaseException):
    """No `except Exception` in a reader can swallow it."""


@contextmanager
def capped():
    def too_slow(*_):
        raise TooSlow(f"over {CASE_SECONDS} s of processor time")

    limits, handler = (
        resource.getrlimit(resource.RLIMIT_AS),
        signal.signal(signal.SIGPROF, too_slow),
    )
    most = psutil.Process().memory_info().vms + CASE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (most, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def fuzz(read, cases):
    """Calls `read(luck)`, which makes one input and reads it. Fails with each kind of fault."""
    seconds, first = float(os.environ.get("FUZZ_SECONDS", 0)), int(os.environ.get("FUZZ_SEED", 0))
    deadline, faults, taken = time.process_time() + seconds, {}, 0
    for seed in itertools.count(first):
        if seed - first >= cases and time.process_time() > deadline:
            break
        try:
            with capped():
                read(random.Random(seed))
            taken += 1
        except FedprivError:
            pass
        except (Exception, TooSlow) as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = [frame for frame in frames if "site-packages" not in frame.filename][-3:]
            told = f"Seed {seed}: {error!r:.300}\n{''.join(traceback.format_list(last))}"
            faults.setdefault((type(error), last[-1].filename, last[-1].lineno), told)
    print(f"{seed - first:,} cases, of which {taken:,} were not refused")
    assert not faults, "\n".join(faults.values())
    assert taken, "every case was refused, so little was tried"


def over_the_wire(content, luck):
    """A message's content with its bytes mangled, if Flower can still parse them."""
    from flwr.common import serde

    proto = serde.recorddict_to_proto(content)
    try:
        return serde.recorddict_from_proto(
            proto.FromString(mangled(proto.SerializeToString(), luck))
        )
    except Exception:
        return content
