"""Frames of pandas, Polars and Arrow keep their names and their sparsity."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import karhunen as k
from karhunen._backend import HOST

LIBRARIES = pytest.mark.parametrize(
    "frame", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]
)


@LIBRARIES
@pytest.mark.parametrize("budget", ["1 GiB", "1 MiB"])
def test_names_and_mixed_types(rng, frame, budget):
    n = 30_000
    columns = {"a": rng.normal(size=n), "b": rng.integers(9, size=n), "c": rng.random(n) < 0.3}
    X = np.column_stack(list(columns.values()))
    with k.config_context(memory_budget=budget):
        model = k.PCA(2).fit(frame(columns))
        scores = model.transform(frame({"extra": np.ones(n)} | dict(reversed(columns.items()))))
    assert list(model.feature_names_in_) == ["a", "b", "c"]
    np.testing.assert_allclose(scores, k.PCA(2).fit_transform(X), atol=1e-10)


@LIBRARIES
def test_float32_stays_and_a_null_is_missing(rng, frame):
    columns = {name: rng.standard_normal(20, np.float32) for name in "abc"}
    assert k.PCA(2).fit_transform(frame(columns)).dtype == np.float32
    with pytest.raises(ValueError, match="NaN, first at row 3, column 3"):
        k.PCA(2).fit(frame(columns | {"d": [1, 2, 3, None] * 5}))


@LIBRARIES
@pytest.mark.parametrize(
    "value",
    [datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1), datetime.timedelta(1), "x", "02134"],
)
def test_dates_and_text_are_rejected_by_name(frame, value):
    with pytest.raises(ValueError, match=r"numbers only.*column\(s\) 'when'"):
        k.PCA(1).fit(frame({"a": [1.0, 2.0, 4.0], "when": [value] * 3}))


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_digits_stored_as_text_are_rejected(dtype):
    frame = pd.DataFrame({"a": [1.0, 2.0, 4.0], "zip": pd.Series(["02134", "1", "2"], dtype=dtype)})
    for data in (frame, pa.table(frame), pl.from_pandas(frame), frame.to_numpy()):
        with pytest.raises(ValueError, match=r"numbers only.*('zip'|'02134')"):
            k.PCA(1).fit(data)


@pytest.mark.parametrize(
    ("convert", "index_name"),
    [
        (pa.table, None),
        (pa.table, "sample"),
        (pa.RecordBatch.from_pandas, None),
        (lambda frame: pl.from_arrow(pa.table(frame)), None),
    ],
)
def test_a_stored_pandas_index_is_not_a_feature(rng, convert, index_name):
    frame = pd.DataFrame(rng.normal(size=(60, 3)), columns=list("abc")).rename_axis(index_name)
    frame = frame[frame.a > 0]
    model = k.PCA(2).fit(table := convert(frame))
    assert table.shape[1] == 4
    assert list(model.feature_names_in_) == ["a", "b", "c"]
    expected = np.linalg.eigvalsh(np.cov(frame.T))[:0:-1]
    np.testing.assert_allclose(model.transform(table).var(0, ddof=1), expected)


def test_a_large_frame_is_not_copied(rng):
    table = pa.table({f"x{j}": rng.standard_normal(200_000) for j in range(10)})
    with k.config_context(memory_budget="4 MiB"):
        k.PCA(2).fit(table.slice(0, 9))  # It imports what the next call needs.
        assert HOST.measure_peak_bytes(lambda: k.PCA(2).fit(table)) < 4 * 2**20


def test_a_sparse_frame_stays_sparse(rng):
    X = sparse.random_array((30_000, 400), density=0.002, rng=rng, format="csc")
    frame = pd.DataFrame(
        {j: pd.arrays.SparseArray(X[:, [j]].toarray()[:, 0], fill_value=0) for j in range(400)}
    )
    frame[400] = dense = rng.standard_normal(30_000)
    model = k.PCA(2, svd_solver="randomized")
    with k.config_context(memory_budget="16 MiB"):
        assert HOST.measure_peak_bytes(lambda: model.fit(frame)) < 16 * 2**20 < 8 * 30_000 * 400 / 5
    expected = k.PCA(2).fit(sparse.hstack([X, dense[:, None]]))
    np.testing.assert_allclose(model.explained_variance_, expected.explained_variance_, rtol=1e-8)


def test_a_sparse_column_whose_gaps_are_nan_has_missing_values():
    frame = pd.DataFrame({"a": pd.arrays.SparseArray([1, np.nan, 3]), "b": [1.0, 5.0, 2.0]})
    with pytest.raises(ValueError, match="NaN, first at row 1, column 0"):
        k.PCA(1).fit(frame)


def test_pandas_missing_value_in_an_object_array(rng):
    X = rng.standard_normal((50, 4))
    objects = X.astype(object)
    objects[3, 1], X[3, 1] = pd.NA, np.nan
    actual, expected = (k.ProbabilisticPCA(1).fit(data).components_ for data in (objects, X))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("budget", ["1 GiB", "64 KiB"])
def test_complex_frames_and_records_are_rejected(rng, budget):
    frame = pd.DataFrame({"a": rng.random(2000), "b": 1j * rng.random(2000)})
    with k.config_context(memory_budget=budget), pytest.raises(ValueError, match="Complex"):
        k.PCA(1).fit(frame)
    with pytest.raises(ValueError, match="numbers only"):
        k.PCA(1).fit(frame.to_records())


@pytest.mark.parametrize("added", [np.asarray, pd.arrays.SparseArray])
def test_one_more_column_does_not_copy_a_large_frame(rng, added):
    frame = pd.DataFrame(rng.standard_normal((100_000, 20)))
    frame[20] = added(rng.integers(2, size=100_000) * (1.0 if added is np.asarray else 1))
    model = k.PCA(2).fit(frame[:9].astype(object))
    with k.config_context(memory_budget="8 MiB"):
        assert HOST.measure_peak_bytes(lambda: model.fit(frame)) < 8 * 2**20
    np.testing.assert_allclose(model.mean_, frame.to_numpy(float).mean(0))
