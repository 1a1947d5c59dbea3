"""The `TrainState`, and what makes states one run: their lineage, successors and settings."""

from ._lineage import Lineage, Place, SavedLineage, new_token
from ._settings import InjectedSettings
from ._skeleton import Skeleton
from ._state import Progress, TrainState, knowing_stacks
from ._succession import Succession
