"""Writing a trained model to one file, and scoring with that file in another process."""

from ._export import Model, export, export_together
from ._model import ExportedModel, load
