"""The diff semantics, held against a plain float64 reference on both paths."""

import math
import os
import pickle
from dataclasses import asdict, replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from monitor import CheckpointError, DiffKind, TensorDiffEngine, TensorSnapshot
from monitor.diff.compare import ExecutionOptions, compare
from monitor.diff.pieces import PIECE, Method, Span, cut
from monitor.diff.planning import run_piece
from monitor.diff.sketch import SketchSpec
from monitor.diff.tensor import CHUNK, Contiguous, InMemory, Tensor

NAN, INF = math.nan, math.inf
COMPILED, EXACT = ExecutionOptions(compile_from=0), ExecutionOptions(compile_from=1 << 62)
both_paths = pytest.mark.parametrize("execution", [COMPILED, EXACT], ids=["compiled", "exact"])


def tensors(**values):
    return {name: Tensor(name, v.shape, v.dtype.name, v.nbytes, InMemory(v.reshape(-1))) for name, v in values.items()}


def one(old, new, threshold=1e-6):
    old, new = np.asarray(old), np.asarray(new)
    snapshots = TensorSnapshot("w", old.shape, old), TensorSnapshot("w", new.shape, new)
    return TensorDiffEngine(threshold).diff_tensors(*snapshots)


def assert_like_reference(old, new, execution, threshold=1e-6):
    (diff,) = table = compare(tensors(w=old), tensors(w=new), threshold, execution).diffs
    with np.errstate(all="ignore"):
        a, b = old.astype(np.float64), new.astype(np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    alike = (a == b) | (np.isnan(a) & np.isnan(b))
    gap = np.abs(b[finite] - a[finite])
    changed = (gap > threshold).sum() + (~finite & ~alike).sum()
    norms = np.linalg.norm(a[finite]), np.linalg.norm(b[finite])
    assert diff.kind == ("value_changed" if changed else "unchanged")
    assert (diff.changed_elements, diff.nan_elements, diff.inf_elements) == (
        changed,
        np.isnan(b).sum(),
        np.isinf(b).sum(),
    )
    found = diff.max_abs_diff, diff.mean_abs_diff, diff.l2_distance, diff.relative_change or 0
    distance = np.linalg.norm(gap)
    wanted = gap.max(initial=0), gap.sum() / len(a), distance, distance / norms[0] if norms[0] else 0
    assert found == pytest.approx(wanted, rel=1e-5, abs=0)
    own = [np.abs(side[np.isfinite(side)]) for side in (a, b)]
    sizes = *map(np.linalg.norm, own), *(side.max(initial=0) for side in own)
    assert (diff.old_norm, diff.new_norm, diff.old_max_abs, diff.max_abs) == pytest.approx(sizes, rel=1e-5, abs=0)
    values = b[np.isfinite(b)]
    assert table.zero_share[0] == np.mean(b == 0)
    if len(values):
        assert table.mean[0] == pytest.approx(values.mean(), abs=1e-5 * np.abs(values).mean())
        assert table.std[0] == pytest.approx(values.std(), rel=1e-4, abs=2e-7 * abs(values.mean()))
        assert table.is_constant[0] or values.min() < values.max()
    assert diff.old_nonfinite_elements == len(a) - len(own[0])
    assert (diff.update_cosine is None) == (not norms[0] or not distance)
    if diff.update_cosine is not None:
        assert diff.update_cosine == pytest.approx(a[finite] @ (b[finite] - a[finite]) / norms[0] / distance, abs=1e-5)
    assert (diff.relative_change is None, diff.cosine_similarity is None) == (not norms[0], not all(norms))
    if all(norms):
        assert diff.cosine_similarity == pytest.approx(a[finite] @ b[finite] / norms[0] / norms[1], abs=1e-5)


def test_statistics_cover_all_elements():
    diff = one([0.0, 0.0], [1.0, 3.0])
    assert (diff.max_abs_diff, diff.mean_abs_diff, diff.changed_elements) == (3, 2, 2)
    assert (diff.relative_change, diff.cosine_similarity) == (None, None)


def test_threshold_is_strict_and_unchanged_keeps_its_statistics():
    diff = one([0.0], [0.5], threshold=0.5)
    assert (diff.kind, diff.max_abs_diff) == (DiffKind.UNCHANGED, 0.5)


def test_kinds_order_and_summary():
    engine = TensorDiffEngine()
    old = [TensorSnapshot(*t) for t in [("d", [1], [1]), ("c", [2, 2], [1] * 4), ("b", [1], [1]), ("e", [1], [1])]]
    new = [TensorSnapshot(*t) for t in [("d", [1], [2]), ("c", [4], [1] * 4), ("a", [1], [NAN]), ("e", [1], [1])]]
    diffs = engine.diff_snapshots(old, new)
    assert [d.kind for d in diffs] == ["added", "removed", "shape_changed", "value_changed", "unchanged"]
    assert (diffs[0].nan_elements, diffs[2].old_shape, diffs[2].new_shape) == (1, (2, 2), (4,))
    assert [d.name for d in engine.significant_diffs(diffs)] == list("abcd")
    summary = engine.summarize(diffs)
    assert (summary.total_changed_elements, summary.unchanged, summary.has_changes()) == (1, 1, True)
    assert not engine.summarize(diffs[4:]).has_changes()
    assert not diffs[3].is_significant(1.0)


def test_nonfinite_pairs():
    diff = one([NAN, INF, INF, 1.0, 1.0], [NAN, INF, -INF, NAN, 3.0])
    assert (diff.changed_elements, diff.max_abs_diff, diff.mean_abs_diff) == (3, 2, 0.4)
    assert (diff.nan_elements, diff.inf_elements) == (2, 2)
    assert diff.is_significant(100)


def test_snapshots():
    engine = TensorDiffEngine()
    diff = engine.diff_tensors(TensorSnapshot("w", [], [1.0]), TensorSnapshot("w", [], [1.0, 0.0, 3.0]))
    assert (diff.changed_elements, diff.mean_abs_diff, diff.new_shape) == (1, 1, ())
    assert TensorSnapshot("w", [], [1, 2]).numel() == 2
    assert not TensorSnapshot("w", [2], [1, 2]).is_compatible(TensorSnapshot("w", [1, 2], [1, 2]))
    with pytest.raises(ValueError, match="do not fit"):
        TensorSnapshot("w", [3], [1, 2])
    with pytest.raises(ValueError, match="threshold"):
        TensorDiffEngine(NAN)
    empty = one(np.zeros((0, 3)), np.zeros((0, 3)))
    assert (empty.kind, empty.max_abs_diff, empty.mean_abs_diff) == ("unchanged", 0, 0)


@pytest.mark.parametrize(
    ("old", "new", "largest"),
    [
        (np.uint8([2]), np.uint8([1]), 1),
        (np.int64([2**62]), np.int64([2**62 + 1]), 1),
        (np.uint64([2**64 - 1]), np.uint64([2**64 - 3]), 2),
        (np.int64([2**60 + 1]), np.float64([2**60]), 1),
        (np.float64([1e10]), np.float64([1e10 + 0.25]), 0.25),
        (np.bool_([True]), np.bool_([False]), 1),
        (np.complex64([0]), np.complex64([3 + 4j]), 5),
    ],
)
def test_wide_types_are_exact(old, new, largest):
    assert one(old, new).max_abs_diff == largest


def test_extreme_float64_stays_finite():
    assert one([1e200] * 4, [2e200] * 4).l2_distance == pytest.approx(2e200)
    assert one([1e-200] * 4, [2e-200] * 4).relative_change == pytest.approx(1)
    diff = one([-1.7e308] * 4, [1.7e308] * 4)
    assert all(map(math.isfinite, (diff.max_abs_diff, diff.mean_abs_diff, diff.l2_distance, diff.relative_change)))


def test_integers_stay_out_of_the_overall_norms():
    old, new = tensors(w=np.float32([3, 4]), n=np.int64([1])), tensors(w=np.float32([6, 8]), n=np.int64([900]))
    whole = compare(old, new).diffs.overall
    assert (whole.l2_distance, whole.relative_change, whole.cosine_similarity) == (5, 1, 1)


@both_paths
@given(data=st.data(), size=st.sampled_from([1, 7, 4096, 4100, 9000]), threshold=st.sampled_from([0, 1e-6, 1.0]))
def test_any_float32_matches_the_reference(execution, data, size, threshold):
    old, new = (data.draw(arrays(np.float32, size)) for _ in range(2))
    assert_like_reference(old, new, execution, threshold)


@both_paths
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_constant_tensors_whose_rounding_errors_all_add_up(execution, dtype):
    for old, new in np.random.default_rng(0).uniform(-100, 100, (300, 2)).astype(dtype):
        assert_like_reference(np.full(4096, old), np.full(4096, new), execution)


@both_paths
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_pattern(execution, dtype):
    patterns = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        assert_like_reference(patterns.astype(np.float32), patterns, execution, threshold=0)
    assert_like_reference(patterns, np.roll(patterns, 1), execution)


@both_paths
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "int8", "uint8"])
def test_every_8_bit_pattern(execution, dtype):
    patterns = np.arange(256, dtype=np.uint8).view(dtype)
    for place in range(256):
        assert_like_reference(patterns[[place]], patterns[[place - 1]], execution, threshold=0)


@both_paths
@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e30])
def test_a_side_keeps_its_norm_when_the_other_is_all_nan(execution, scale):
    values, lost = np.arange(5000, dtype=np.float32) * np.float32(scale), np.full(5000, NAN, np.float32)
    assert_like_reference(values, lost, execution)
    assert_like_reference(lost, values, execution)


@both_paths
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("value", [1e-3, 9, INF, NAN])
def test_an_old_value_late_in_a_tensor_is_not_passed_over(execution, dtype, value):
    new = np.random.default_rng(0).standard_normal(10_001).astype(dtype)
    old = new.copy()
    old[0], old[9000] = 8, value
    assert_like_reference(old, new, execution)


@both_paths
def test_a_difference_that_rounds_onto_the_threshold(execution):
    assert_like_reference(np.float32([-1e-10, 1e-10]), np.float32([1, 1]), execution, threshold=1.0)


@both_paths
@pytest.mark.parametrize("scale", [1e-30, 1, 1e20])
def test_a_tensor_of_several_pieces(execution, scale):
    random = np.random.default_rng(0)
    old = random.standard_normal(PIECE + 12345, np.float32) * np.float32(scale)
    new = old * np.float32(1.001)
    new[-5] = NAN
    assert_like_reference(old, new, execution)


@pytest.mark.parametrize("fingerprint", [False, True])
def test_the_compiled_pass_reads_files_itself(tmp_path, fingerprint):
    values = np.random.default_rng(0).standard_normal(PIECE + CHUNK + 77, np.float32)
    arrays, stored = (values.astype(np.float16), values * np.float32(1.01)), []
    for side, array in enumerate(arrays):
        (path := tmp_path / str(side)).write_bytes(b"odd" + array.tobytes())
        stored.append({"w": replace(tensors(w=array)["w"], source=Contiguous(str(path), 3, array.dtype))})
    for old, in_memory in ((stored[0], tensors(w=arrays[0])), ({}, {})):
        found = compare(old, stored[1], execution=COMPILED, fingerprint=fingerprint)
        wanted = compare(in_memory, tensors(w=arrays[1]), execution=EXACT, fingerprint=fingerprint)
        assert found.fingerprint == wanted.fingerprint
        figures = [{k: v for k, v in asdict(c.diffs[0]).items() if isinstance(v, int | float)} for c in (found, wanted)]
        assert figures[0] == pytest.approx(figures[1], rel=1e-6)
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(CheckpointError, match="changed while"):
        compare(*stored, execution=COMPILED, fingerprint=fingerprint)


def test_results_do_not_depend_on_the_executor():
    values = np.random.default_rng(0).standard_normal(PIECE * 2 + 5, np.float32)
    sides = tensors(w=values), tensors(w=values * 2)
    elsewhere = ExecutionOptions(
        executor=lambda pieces, _: [run_piece(pickle.loads(pickle.dumps(piece))) for piece in pieces]
    )
    there, here = (
        compare(*sides, execution=where, fingerprint=True, weight_sketch=True) for where in (elsewhere, None)
    )
    assert (there.diffs, there.fingerprint) == (here.diffs, here.fingerprint)
    assert np.array_equal(there.weight_sketch, here.weight_sketch)


@pytest.mark.parametrize(
    ("size", "sketch", "count"), [(3, None, 3), (32, None, 16), (400, None, 100), (400, SketchSpec(), 400)]
)
def test_a_large_comparison_has_longer_pieces_unless_its_update_is_stored(size, sketch, count):
    source = Contiguous("model", 0, np.dtype(np.float32))
    found = cut([Span("w", source, source, 0, size * PIECE)], Method(0, False, sketch=sketch))
    assert (len(found), sum(span.stop - span.start for each in found for span in each.spans)) == (count, size * PIECE)


def test_fingerprint_follows_the_weights_alone():
    def fingerprint(old, **new):
        return compare(old, tensors(**new), fingerprint=True).fingerprint

    values = np.float32([1, 2])
    assert fingerprint({}, w=values) == fingerprint(tensors(w=values * 2), **{"module.w": values})
    assert fingerprint({}, w=values) != fingerprint({}, w=values[::-1])


def test_wrapper_prefixes_are_seen_through_and_noted():
    (diff,) = compare(tensors(w=np.ones(2)), tensors(**{"_orig_mod.module.w": np.ones(2)})).diffs
    assert (diff.name, diff.kind, diff.note) == ("_orig_mod.module.w", "unchanged", "was w")


def test_undecodable_tensors_are_never_passed_unseen():
    def opaque(data):
        return {"w": Tensor("w", (4,), "Q9", 2, data and InMemory(np.uint8(data)), "unknown block type")}

    assert compare(opaque([1, 2]), opaque([1, 2])).diffs[0].kind == "unchanged"
    (diff,) = compare(opaque([1, 2]), opaque([1, 3]), threshold=5).diffs
    assert (diff.kind, diff.note) == ("value_changed", "compared by bytes: unknown block type")
    (diff,) = compare(opaque(None), opaque(None)).diffs
    assert (diff.kind, diff.note) == ("value_changed", "not compared: unknown block type")
