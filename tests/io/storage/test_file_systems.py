"""Checkpoints on file systems as clusters have them."""

import shutil
import subprocess
import sys

import pytest

from tests.hosts import jobs

NO_LOCKS = """
#include <cerrno>
#include <cstdarg>
#include <dlfcn.h>
#include <fcntl.h>
extern "C" int flock(int, int) { return errno = ENOSYS, -1; }
static int control(const char* name, int file, int command, void* argument) {
  if (command == F_SETLK || command == F_SETLKW) return errno = ENOSYS, -1;
  if (command == F_OFD_SETLK || command == F_OFD_SETLKW) return errno = ENOSYS, -1;
  return ((int (*)(int, int, ...))dlsym(RTLD_NEXT, name))(file, command, argument);
}
#define REPLACE(name) extern "C" int name(int file, int command, ...) { \\
  va_list rest; va_start(rest, command); \\
  return control(#name, file, command, va_arg(rest, void*)); }
REPLACE(fcntl) REPLACE(fcntl64)
"""

# A root of the test's own, in which it can make /gs.
NEW_ROOT = """
set -e
mount -t tmpfs none "$0"
for entry in /*; do
    if [ -L "$entry" ]; then cp -P "$entry" "$0"
    elif [ -d "$entry" ]; then mkdir "$0$entry"; mount --rbind "$entry" "$0$entry"; fi
done
exec unshare --root "$0" "$@"
"""

ROUND_TRIP = """
import numpy as np, jaxkv
for folder in "/gs/run", "/hf/run", "/s3/run":
    for value in 1, 2:
        jaxkv.save(folder, {"w": np.full(3, value)})
    print(jaxkv.restore(folder, {"w": np.zeros(3, int)})["w"])
"""


@pytest.mark.slow
@pytest.mark.skipif(not (jobs.unshare() and shutil.which("c++")), reason="needs namespaces and C++")
def test_saving_without_locks_in_folders_that_are_named_like_buckets(tmp_path):
    library, root = tmp_path / "no_locks.so", tmp_path / "root"
    root.mkdir()
    compiler = ["c++", "-shared", "-fPIC", "-w", "-xc++", "-", "-o", library]
    subprocess.run(compiler, input=NO_LOCKS, text=True, check=True)
    python = ["env", f"LD_PRELOAD={library}", sys.executable, "-c", ROUND_TRIP]

    done = jobs.run(["unshare", "-m", "sh", "-c", NEW_ROOT, root, *python])

    assert done.stdout == "[2 2 2]\n" * 3, done.stderr
