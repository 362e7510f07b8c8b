"""Our modelled time over that of the fastest peer."""

import collections
from collections.abc import Iterable, Iterator

from .run import Row

_PLACE = ("op", "case", "pass", "chip")


def to_best_peer(modelled: Iterable[Row]) -> Iterator[Row]:
    """One row for each case, pass and chip with a peer: our worst case, if that has a limit, over its best."""
    contests: dict[tuple[str, ...], list[Row]] = collections.defaultdict(list)
    for row in modelled:
        contests[tuple(row[key] for key in _PLACE)].append(row)
    for place, rows in contests.items():
        ours = [row for row in rows if row["ours"]]
        peers = [row for row in rows if not row["ours"]]
        if ours and peers and ours[0]["worst"]:
            best = min(peers, key=lambda row: row["best"]["seconds"])
            ratio = ours[0]["worst"]["seconds"] / best["best"]["seconds"]
            yield dict(zip(_PLACE, place, strict=True)) | {"peer": best["contender"], "ratio": ratio}
