"""Writing a trained model to one file: whole, or as a *delta* from an earlier one."""

from ._export import Since, export, export_together
from ._sources import Model
