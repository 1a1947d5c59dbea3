"""Audits a trainer's step. As a script, it prints the figures for some numbers of devices."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv

WIDTH = 16


def summed(params, batch):
    rows = sum(params[name][ids] for name, ids in batch.items())
    return jnp.mean(jnp.sin(rows @ params["out"]))


def audited(
    optimizer, devices=4, tables=1, rows=10**6, width=WIDTH, ids=1024, loss=summed, **options
):
    """`ids` are those of each device."""
    names = [f"t{number}" for number in range(tables)]
    params = dict.fromkeys(names, jax.ShapeDtypeStruct((rows, width), np.float32))
    batch = dict.fromkeys(names, jax.ShapeDtypeStruct((devices * ids,), np.int32))
    trainer = jaxkv.Trainer(loss, optimizer, devices=jax.devices()[:devices], **options)
    template = trainer.template(params | {"out": np.ones(width, np.float32)})
    return jaxkv.audit(trainer.lower(template, batch))


def received(report):
    return sum(collective.bytes for collective in report.collectives)


if __name__ == "__main__":
    reports = [audited(jaxkv.adam(0.1), int(devices), shard=True) for devices in sys.argv[1:]]
    print(json.dumps([[received(report), report.scratch_bytes] for report in reports]))
