import dataclasses
from typing import NamedTuple
class Route(NamedTuple):
    reads_hbm: bool
    writes_hbm: bool
READ=Route(True,False); WRITE=Route(False,True)
Event=Cost=Semaphore=object
@dataclasses.dataclass(eq=False)
class Work:
    usage: object
    block: object
@dataclasses.dataclass(eq=False)
class Start:
    semaphore: object
    nbytes: int
    route: Route
    padding: float=1.0
@dataclasses.dataclass(eq=False)
class Wait:
    semaphore: object
    nbytes: int
