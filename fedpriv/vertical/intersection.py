"""Private set intersection: a party learns which of its ids the other has, and no other id."""

import contextlib
import hashlib
import secrets
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from spu import psi

from fedpriv.errors import FedprivError
from fedpriv.vertical.engine import Session
from fedpriv.vertical.link import Token
from fedpriv.vertical.schedule import Indices


def shared_rows(session: Session, ids: Sequence[str], scratch: Path) -> Indices:
    """Positions of the ids that both hold, in an order that is the same at both."""
    # SPU works through files and misreads some characters. Hashes under a key that exists only
    # in memory are safe to write, and mean nothing if a crash leaves them behind.
    half = secrets.token_hex(16)
    key = "".join(sorted([half, session.link.exchange("hash key", half, Token)])).encode()
    rows = {
        "h" + hashlib.blake2b(name.encode(), key=key, digest_size=16).hexdigest(): row
        for row, name in enumerate(ids)
    }
    own, both = scratch / "own.csv", scratch / "both.csv"
    # Sorted, so that nothing depends on the order of the party's table.
    own.write_text("\n".join(["id", *sorted(rows), ""]))
    config = psi.PsiExecuteConfig(
        protocol_conf=psi.PsiProtocolConfig(psi.PsiProtocol.PROTOCOL_RR22, broadcast_result=True),
        input_params=psi.InputParams(path=str(own), selected_keys=["id"], keys_unique=True),
        output_params=psi.OutputParams(path=str(both), disable_alignment=True),
    )
    session.context.barrier()
    psi.psi_execute(config, session.context.spawn())
    _remove_trace(scratch)
    found = [rows[line.strip('"')] for line in both.read_text().split()[1:]]
    # An answer is awaited, so that neither party leaves while the other is still inside SPU.
    session.link.exchange("matched", len(found))
    if not found:
        raise FedprivError(
            "The parties have no id in common. Ids match as text, so 007 is not 7: "
            "check that both tables write them alike, and that `id` names the right columns."
        )
    # By length first, which puts whole numbers in their usual order.
    return np.array(sorted(found, key=lambda row: (len(ids[row]), ids[row])))


def _remove_trace(scratch: Path) -> None:
    """SPU always leaves its timings in /tmp. Ours has this process's arguments in it."""
    for trace in Path("/tmp").glob("psi_*.trace"):
        with contextlib.suppress(OSError):
            if trace.is_file() and bytes(scratch) in trace.read_bytes():
                trace.unlink()
