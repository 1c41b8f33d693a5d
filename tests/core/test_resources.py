import struct
from pathlib import Path

import pytest

from cachectl import Selector, Store
from cachectl.bundle import arrow
from cachectl.formats.resources import stated_resources
from tests.observed import observe, tune_gemm, tune_vector_add
from tests.support import cachectl, one


def resources(root, state="live"):
    return {entry.id: stated_resources(entry) for entry in Store(root).ls(state=state, resources=True)}


def plant_a_spill(kernel, stack_bytes):
    """Rewrites the attribute of a Triton kernel's cubin that states its stack."""
    (path,) = Path(kernel.path).glob("*.cubin")
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.index(b"\x04\x12\x08\x00") + 8, stack_bytes)
    path.write_bytes(data)


def test_every_release_and_backend_has_them_and_a_library_agrees_with_its_cubin(corpus):
    roots = [corpus / "gpu", *corpus.glob("history/t*")]
    entries = [entry for root in roots for entry in Store(root).ls(resources=True) if entry.arch]
    assert len(entries) > 100 and not [entry for entry in entries if None in stated_resources(entry)]
    binaries = {entry.links[0]: entry for entry in entries if entry.kind == "tilelang-binary"}
    pairs = [(e, binaries[e.links[1]]) for e in entries if len(e.links) == 2 and e.links[1] in binaries]
    assert len(pairs) > 20 and all(stated_resources(a)[:2] == stated_resources(b)[:2] for a, b in pairs)


def test_shared_memory_includes_what_the_launch_asks_for(corpus):
    tuning = Store(corpus / "gpu").show(
        one(corpus / "gpu", "tilelang-autotune", signature="3 x float16[1024, 1024]")
    )
    bm, bn, bk, stages = tuning.entry.config.values()
    assert tuning.entry.shared_bytes == 2048 + 2 * (bm + bn) * bk * stages


def test_ls_finds_the_spill_first_and_plain_ls_reads_no_binary(root):
    plant_a_spill(kernel := one(root, "triton-kernel"), 512)
    header, first, *_, summary = cachectl("ls", "--resources", "--root", root).out.splitlines()
    assert header.split()[3:6] == ["REGS", "STACK", "SHARED"] and summary.endswith("1 with a stack")
    assert (first.split()[0], first.split()[4]) == (kernel.id[:8], "512")
    assert (
        cachectl("ls", "--kernels", "--sort", "stack", "--json", "--root", root).json[0]["stack_bytes"] == 512
    )
    registers = [e["registers"] for e in cachectl("ls", "--sort", "registers", "--json", "--root", root).json]
    assert registers == sorted(filter(None, registers), reverse=True) + [None] * 30
    assert {entry.registers for entry in Store(root).ls()} == {None}


def test_a_damaged_binary_has_no_resources_and_a_note_says_so(root):
    (path,) = Path((kernel := one(root, "triton-kernel")).path).glob("*.cubin")
    path.write_bytes(path.read_bytes()[:-200])
    outcome = cachectl("ls", "vector_add", "--resources", "--root", root)
    assert kernel.id[:8] not in outcome.out and "the resources of 1 kernel are unknown" in outcome.err


@pytest.mark.slow
def test_bundles_carry_them_with_and_without_contents(corpus, bundle, tmp_path):
    Store(corpus / "gpu").export(listing := tmp_path / "listing.parquet", files=False)
    table = (
        arrow.load("parquet").read_table(bundle).drop_columns(["registers", "stack_bytes", "shared_bytes"])
    )
    arrow.load("parquet").write_table(table, older := tmp_path / "older.parquet")
    expected = resources(corpus / "gpu")
    assert all(resources(tmp_path, state) == expected for state in (bundle, listing, older))
    assert {e.id: stated_resources(e) for e in Store(tmp_path).ls(state=listing)} == expected


def test_show_has_them_for_each_candidate(root):
    tunings, kernels = tune_gemm(root), tune_vector_add(root)
    plant_a_spill(kernels[256, 8], 64)
    tuning = one(root, "triton-autotune")
    for candidate in cachectl("show", tuning.id, "--root", root, "--json").json["candidates"]:
        setting = candidate["config"]["BLOCK"], candidate["config"]["num_warps"]
        assert (candidate["id"], candidate["stack_bytes"]) == (
            kernels[setting].id,
            64 * (setting == (256, 8)),
        )
    assert "REGS  STACK  SHARED" in cachectl("show", tuning.id, "--root", root).out
    found = Store(root).show(tunings[2048]).kernels
    assert len({k.id for k in found}) == 8 and all("n=2048" in k.arguments and k.registers for k in found)


def test_a_candidates_kernel_is_never_a_guess(root):
    unhooked = Store(root).show(one(root, "triton-autotune"))
    assert unhooked.kernels == [None] * 4
    kernels = tune_vector_add(root)
    observe(root, (kernels[1024, 8], {"arguments": "3 x *fp32, i32, BLOCK=256"}))
    found = Store(root).show(unhooked.entry).kernels
    assert {kernel and kernel.id for kernel in found} == {kernels[256, 2].id, kernels[1024, 2].id, None}
    tuning = tune_gemm(root)[1024]
    Store(root).prune(Selector(kind="tilelang-kernel"))
    assert [kernel and kernel.id for kernel in Store(root).show(tuning).kernels] == [tuning.id] + [None] * 7
