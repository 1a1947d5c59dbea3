"""What makes states one run: their lineage, their successors, and their optimizer's settings."""

from ._lineage import Lineage, Place, SavedLineage, new_token
from ._settings import InjectedSettings, SavedSettings
from ._signals import Handler, HeldInterrupt
from ._succession import Succession
