"""Replacing what is at a path atomically, while others on any host may be replacing it too.

A writer fills a `Draft` and renames it over the old file, so a reader sees the old one or the new
one, whole, even after a power cut. No lock is needed: `overtaking` has the rule by which writers
delete each other's drafts. `replacing_file` puts the two together for a single file. A checkpoint
uses them for its index, which names a directory of data.
"""

from ._access import PRIVATE_FOLDER, Access, access_of
from ._disk import NO_ROOM, make_folders, sync
from ._drafts import Destination, Draft, DraftDeletedError, LeftoversDeletedError, overtaking
from ._private import private_folder, temporary_folder
from ._single_file import replacing_file
