"""The time of saving to an S3 server on loopback, beside TensorStore writing the same bytes."""

import argparse
import contextlib
import functools
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import jaxkv
from benchmarks.checkpoints import WIDTH, seconds_of
from benchmarks.options import Options
from benchmarks.report import hardware, megabytes, milliseconds, print_table, progress, ratio
from benchmarks.rounds import Rounds, Timer
from benchmarks.workers import isolate
from jaxkv.distributed import chunk_bytes

HOST, PORT, BUCKET, REGION = "127.0.0.1", 9000, "benchmark", "us-east-1"
ENDPOINT, USER, PASSWORD = f"http://{HOST}:{PORT}", "made-up-user", "made-up-password"
NAMES, FIRST, RESTORE = ("jaxkv", "TensorStore"), "Save to a new path", "Restore"
TARGETS = {FIRST: 1.2, "Save again": 1.2, RESTORE: None}


def environment() -> dict[str, str]:
    """This process's, without real credentials and proxies."""
    unwanted = lambda name: name.startswith("AWS_") or name.lower().endswith("_proxy")  # noqa: E731
    return {name: value for name, value in os.environ.items() if not unwanted(name)} | {
        "AWS_ENDPOINT_URL": ENDPOINT,
        "AWS_REGION": REGION,
        "AWS_ACCESS_KEY_ID": USER,
        "AWS_SECRET_ACCESS_KEY": PASSWORD,
        "AWS_EC2_METADATA_DISABLED": "true",
        "MINIO_ROOT_USER": USER,
        "MINIO_ROOT_PASSWORD": PASSWORD,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }


@contextlib.contextmanager
def serving(minio: str | None) -> Iterator[None]:
    import boto3  # It comes with moto, and only makes the bucket.

    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        command = [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(PORT)]
        if minio:
            command = [minio, "server", "--address", f"{HOST}:{PORT}", f"{folder}/objects"]
        with subprocess.Popen(command, stdout=log, stderr=log) as server:
            try:
                while not is_listening():
                    if server.poll() is not None:
                        sys.exit(f"The server ended:\n{Path(log.name).read_text()}")
                    time.sleep(0.1)
                boto3.client("s3", region_name=REGION).create_bucket(Bucket=BUCKET)
                yield
            finally:
                server.kill()


def is_listening() -> bool:
    with socket.socket() as client:
        return client.connect_ex((HOST, PORT)) == 0


def timers_for(table: np.ndarray) -> dict[tuple[str, str], Timer]:
    """TensorStore gets the whole table at once, as one array with a checkpoint's chunks."""
    import tensorstore

    url = f"s3://{BUCKET}/jaxkv"
    store = {"driver": "s3", "bucket": BUCKET, "endpoint": ENDPOINT, "aws_region": REGION}
    spec = {
        "driver": "zarr3",
        "kvstore": store | {"path": "plain/", "aws_credentials": {"type": "environment"}},
        "metadata": {"codecs": ["bytes", "crc32c"]},
    }
    layout = tensorstore.ChunkLayout(chunk_shape=(chunk_bytes() // table[0].nbytes, WIDTH))
    like = {"shape": table.shape, "dtype": table.dtype, "chunk_layout": layout}
    array = tensorstore.open(spec, create=True, **like).result()
    write = functools.partial(array.write, table, can_reference_source_data_indefinitely=True)
    saves = {"jaxkv": lambda: jaxkv.save(url, table), "TensorStore": lambda: write().result()}
    reads = {
        "jaxkv": lambda: jaxkv.restore(url, table),
        "TensorStore": lambda: array.read().result(),
    }
    folders = {"jaxkv": "jaxkv/", "TensorStore": "plain/c"}

    def timer(call: str, name: str, _: int) -> float:
        if call == FIRST:
            own = tensorstore.KvStore.open(spec["kvstore"] | {"path": folders[name]}).result()
            own.delete_range(tensorstore.KvStore.KeyRange()).result()
        return seconds_of((reads if call == RESTORE else saves)[name])

    for name in NAMES:
        saves[name]()
        np.testing.assert_array_equal(reads[name](), table)
    return {(x, name): functools.partial(timer, x, name) for x in TARGETS for name in NAMES}


def add_options(options: Options) -> None:
    options.add_count("--megabytes", 1000, "of the table")
    options.add_rounds(5, turn_seconds=None)
    options.add_argument("--minio", metavar="PATH", help="MinIO's server, in place of moto's")


def run(args: argparse.Namespace) -> None:
    """Checks that both contenders write the table, and times each call in rounds."""
    isolate(environment())  # Clients look for a cloud's metadata server.
    print(f"{hardware()}\n")
    rows = args.megabytes * 10**6 // (4 * WIDTH)
    table = np.random.default_rng(0).standard_normal((rows, WIDTH), np.float32)
    with serving(args.minio):
        progress("saving and restoring")
        times = Rounds(args.rounds, 0).run(timers_for(table))
    print_table(
        "Object stores",
        f"Milliseconds for {megabytes(table.nbytes)}, with {'MinIO' if args.minio else 'moto'} on "
        "the same cores. Saving again, jaxkv deletes the old data, and TensorStore overwrites it.",
        ["Call", *NAMES, "Ratio"],
        [
            [
                call,
                *(milliseconds(times[call, own]) for own in NAMES),
                ratio(times[call, "jaxkv"] / times[call, "TensorStore"], at_most=target),
            ]
            for call, target in TARGETS.items()
        ],
    )
