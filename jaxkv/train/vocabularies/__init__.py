"""What a trainer does with raw ids: from a batch's columns to rows that start afresh."""

from ._admission import Admission, admitted, settled, with_found_rows, with_planned_rows
from ._columns import Vocabularies
from ._refusals import RefusalWatch
from ._tables import tables_looked_up
