"""The forms that only an accelerator's programs take.

These texts are written to XLA's syntax, and come from no compiler. `make check-accelerators` has
`audit` read real ones.
"""

import jax
import numpy as np
import pytest

import jaxkv

ROWS, COLUMNS = (f"f32[100000,64]{{{order}:T(8,128)}}" for order in ("1,0", "0,1"))
FAST = ROWS.replace("}", "S(1)}")
IDS, UPDATES, FLAG = "s32[8]{0:T(128)}", "f32[8,64]{1,0:T(8,128)S(1)}", "u32[]{:S(2)}"


def program(stored, body):
    return f"""HloModule jit_step, input_output_alias={{ {{}}: (0, {{}}, may-alias) }}

%add (a: f32[], b: f32[]) -> f32[] {{
  %a = f32[]{{:T(128)}} parameter(0)
  %b = f32[]{{:T(128)}} parameter(1)
  ROOT %sum = f32[]{{:T(128)}} add(f32[]{{:T(128)}} %a, f32[]{{:T(128)}} %b)
}}

%fused (t: f32[100000,64], i: s32[8], u: f32[8,64]) -> f32[100000,64] {{
  %t = {ROWS} parameter(0)
  %i = {IDS} parameter(1)
  %u = {UPDATES} parameter(2)
  %checked = {IDS} custom-call(%i), custom_call_target="AssumeGatherIndicesInBound"
  ROOT %s = {ROWS} scatter(%t, %checked, %u), index_vector_dim=1, to_apply=%add
}}

%exchange (x: f32[8,64]) -> f32[8,64] {{
  %x = {UPDATES} parameter(0)
  ROOT %swapped = {UPDATES} all-to-all(%x), dimensions={{0}}
}}

ENTRY %main (table: f32[100000,64], ids: s32[8], own: f32[8,64]) -> f32[100000,64] {{
  %table = {stored} parameter(0), metadata={{op_name="table"}}
  %ids = {IDS} parameter(1), metadata={{op_name="ids"}}
  %own = {UPDATES} parameter(2), metadata={{op_name="own"}}
  %sending = (({UPDATES}), {UPDATES}) async-start(%own), calls=%exchange
  %sent = {UPDATES} async-done(%sending)
  %summing = (({UPDATES}), {UPDATES}, {FLAG}) all-reduce-start(%sent), to_apply=%add
  %rows = {UPDATES} all-reduce-done(%summing)
{body}
}}
"""


IN_PLACE = f"  ROOT %new = {ROWS} fusion(%table, %ids, %rows), kind=kCustom, calls=%fused"
TRANSPOSED = f"""  %by_rows = {ROWS} copy({COLUMNS} %table)
  %new = {ROWS} fusion(%by_rows, %ids, %rows), kind=kCustom, calls=%fused
  ROOT %back = {COLUMNS} copy(%new)"""


def copied_to(place):
    return f"""  %start = ({place}, {ROWS}, {FLAG}) copy-start(%table)
  %done = {place} copy-done(%start)
  ROOT %new = {ROWS} fusion(%done, %ids, %rows), kind=kCustom, calls=%fused"""


def step(table, ids, own):
    return table.at[ids].add(own)


ARGUMENTS = np.ones((100_000, 64), np.float32), np.arange(8), np.ones((8, 64), np.float32)


@pytest.mark.parametrize(
    ("stored", "body", "causes"),
    [
        (ROWS, IN_PLACE, []),
        (COLUMNS, TRANSPOSED, ["layout", "layout"]),
        (ROWS, copied_to(ROWS), ["old rows still read"]),
        (ROWS, copied_to(FAST), []),
    ],
    ids=["in place", "transposed", "copied in the background", "prefetched"],
)
def test_tiled_layouts_and_background_work_are_read(monkeypatch, stored, body, causes):
    monkeypatch.setattr(jax.stages.Compiled, "as_text", lambda _: program(stored, body))
    report = jaxkv.audit(jax.jit(step, donate_argnums=0), *ARGUMENTS)

    assert report.tables == ("table",)
    assert [finding.cause for finding in report.findings] == causes
    assert [(x.kind, x.bytes) for x in report.collectives] == [
        ("all-to-all", 8 * 64 * 4),
        ("all-reduce", 8 * 64 * 4),
    ]


@pytest.mark.parametrize("text", [None, "", program(ROWS, IN_PLACE.replace("%ids", "%unknown"))])
def test_an_unreadable_program_never_passes_but_still_runs(monkeypatch, text):
    monkeypatch.setattr(jax.stages.Compiled, "as_text", lambda _: text)
    jitted = jaxkv.jit(step, donate_argnums=0)

    with pytest.raises(RuntimeError, match="cannot read the compiled program"):
        jaxkv.audit(jitted, *ARGUMENTS)
    with pytest.warns(UserWarning, match="`step` was not checked"):
        assert jitted(*ARGUMENTS)[0, 0] == 2
