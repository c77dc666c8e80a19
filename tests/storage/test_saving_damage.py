"""`load` refuses a damaged file, and names the field."""

import io
import json
import pickle
import re
import tracemalloc
import zipfile

import numpy as np
import pytest
from saved_models import CASES, INPUTS, RESULTS, SAVED_DIRECTORY, X, build_case, read_archive
from scipy import sparse

import karhunen as k
from karhunen._data.sparse import validate_sparse_indices
from karhunen._storage import FORMAT

CONDITIONAL = ("feature_names_in_", "output_config")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.npz"


def write_file(path, description, arrays):
    np.savez(path, karhunen=np.frombuffer(json.dumps(description).encode(), np.uint8), **arrays)


def assert_refused(path, message):
    with pytest.raises(ValueError, match=f"truncated or damaged.*{message}"):
        k.load(path)


def iterate_fields(record, prefix="state"):
    """Each field of a record and of its parts: its dotted path, its holder and its key."""
    for key, value in list(record["state"].items()):
        yield f"{prefix}.{key}", record["state"], key
        if isinstance(value, dict) and "class" in value:
            yield from iterate_fields(value, f"{prefix}.{key}")


def test_bad_files_get_a_clear_error(path):
    k.save(build_case("pca"), path)
    whole = path.read_bytes()
    description, arrays = read_archive(path)
    flipped = bytes(byte ^ (index == 300) for index, byte in enumerate(whole))
    for content in (b"", whole[:-30], whole[:100], flipped, pickle.dumps(X)):
        path.write_bytes(content)
        assert_refused(path, "")
    for other in ([], {}, {"format": "2"}, {"format": 1}, {"format": 2}):
        write_file(path, other, arrays)
        assert_refused(path, "")
    np.savez(path, X=X)
    with pytest.raises(ValueError, match="did not write it"):
        k.load(path)
    write_file(path, description | {"format": FORMAT + 1}, arrays)
    with pytest.raises(ValueError, match=f"is in format {FORMAT + 1}.*Upgrade"):
        k.load(path)


@pytest.mark.parametrize("name", CASES | RESULTS)
def test_every_field_must_be_present_and_of_its_kind(path, name):
    k.save(build_case(name), path)
    description, arrays = read_archive(path)
    for where, holder, key in iterate_fields(description):
        value = holder.pop(key)
        if key not in CONDITIONAL:
            write_file(path, description, arrays)
            assert_refused(path, f"{re.escape(where)} is missing")
        holder[key] = 1.5 if isinstance(value, str) else "text"
        if value is not None:
            write_file(path, description, arrays)
            assert_refused(path, re.escape(where))
        holder[key] = value


@pytest.mark.parametrize(
    ("name", "member", "change", "message"),
    [
        ("pca", "state.components_", lambda x: x[:1], "its size k is 1, and 2 in state.n_comp"),
        ("pca", "state.mean_", lambda x: x[None], r"its shape must be \(d\)"),
        ("pca", "state.subspace.mean", lambda x: x[1:], "its size d is 3, and 4 in state.n_feat"),
        ("pca", "state.subspace.mean", np.float32, "its dtype must be float64"),
        ("pca", "state.mean_", np.int64, "its dtype must be float32 or float64"),
        ("pca", "state.mean_", lambda x: x.astype(object), ".*allow_pickle"),
        ("pls", "state.y_scale", lambda x: np.ones(2), "its size t is 2, and 1 in state.path"),
        ("ridge", "state.coef_", lambda x: x[0], "its shape must be"),
        ("factor", "state.heywood_features_", np.float64, "its dtype must be int32 or int64"),
        ("curve", "state.overlap.quantiles", lambda x: x[1:], "its size q"),
        ("mds-cityblock", "state.expansion.anchors", lambda x: x[:, 1:], "it must have 4 columns"),
        ("kernel-poly", "state.expansion.anchors", np.complex128, "the rows are not"),
        ("mds-precomputed", "state.expansion.anchors", lambda x: x + 16, ".*from 0 to 15"),
        ("mds-precomputed", "state.expansion.anchors", lambda x: -1 - x, ".*from 0 to 15"),
        ("mds-precomputed", "state.expansion.anchors", lambda x: x / 2, ".*integers"),
        ("isomap", "state.expansion.anchors", lambda x: x + 1, ".*from 0 to 15"),
    ],
)
def test_a_wrong_array_is_rejected(path, name, member, change, message):
    k.save(build_case(name), path)
    description, arrays = read_archive(path)
    write_file(path, description, arrays | {member: change(arrays[member])})
    assert_refused(path, f"{member}: {message}")


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("indices", lambda x: x + 1),
        ("indices", lambda x: x - 1),
        ("indices", np.float64),
        ("indptr", lambda x: x * 2),
        ("indptr", lambda x: np.concatenate([x[:-1], [0]])),
        ("indptr", lambda x: np.where(np.arange(len(x)) == 1, 2**30, 0)),
        ("data", lambda x: x[1:]),
    ],
)
def test_sparse_indices_are_checked(path, part, change):
    k.save(k.KernelPCA().fit(INPUTS["sparse"]), path)
    description, arrays = read_archive(path)
    member = f"state.expansion.anchors.{part}"
    write_file(path, description, arrays | {member: change(arrays[member])})
    assert_refused(path, "state.expansion.anchors: ")


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("pca", '"PCA"', '"save"', "'save'"),
        ("pca", '"PCA"', '"subspace"', "'subspace'"),
        ("pca", '"class": "subspace"', '"class": "path"', "state.subspace cannot be"),
        ("pca", '"whiten": true, ', "", "parameters.whiten is missing"),
        ("pca", '"whiten"', '"bleach"', "parameters.bleach is not"),
        ("pca", '"fitted": true', '"fitted": false', "is in a model that is not fitted"),
        ("pca", '"n_samples_": 16', '"n_samples_": null', "state.n_samples_: it must be"),
        ("pca", '"n_samples_": 16', '"n_samples_": true', "state.n_samples_: it must be"),
        ("pca", '"objects": ["a"', '"objects": [1', "state.feature_names_in_: it must hold"),
        ("pca", '"state.mean_"', '"absent"', "state.mean_: .*absent"),
        ("pca-float32", '"PCG64"', '"seed"', "parameters.random_state: 'seed'"),
        ("pcr", '"KFold"', '"GridSearchCV"', "parameters.cv: "),
        ("kernel-cosine", '"class": "cosine"', '"class": "function"', "state.expansion.kernel"),
        ("mds-braycurtis", '"class": "braycurtis"', '"class": "cosine"', "inner cannot be"),
        ("isomap", '"neighbour_count": 5', '"neighbour_count": 17', "state.neighbour_count: "),
    ],
)
def test_a_wrong_description_is_rejected(path, name, old, new, message):
    k.save(build_case(name), path)
    description, arrays = read_archive(path)
    write_file(path, json.loads(json.dumps(description).replace(old, new)), arrays)
    assert_refused(path, message)


def test_format_1_gets_the_same_checks(path):
    description, arrays = read_archive(SAVED_DIRECTORY / "format-1" / "pca.npz")
    write_file(path, description, arrays | {"1.components_": np.ones((2, 3))})
    assert_refused(path, "state.components_: its size d")
    del description["content"]["object"]["state"]["_subspace"]
    write_file(path, description, arrays)
    assert_refused(path, "state.subspace is missing")


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("member", ["karhunen", "state.training_errors"])
@pytest.mark.parametrize("count", [10**8, 10**12])
def test_a_tiny_file_cannot_ask_for_a_large_array(path, compression, member, count):
    k.save(build_case("pca"), path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    header = {"descr": "<f8", "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(content := io.BytesIO(), header)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in (members | {f"{member}.npy": content.getvalue()}).items():
            archive.writestr(name, data)
        archive.getinfo(f"{member}.npy").file_size += 8 * count  # The directory is wrong too.
    tracemalloc.start()
    try:
        assert_refused(path, f"{member}' declares the shape")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_a_file_that_was_compressed_still_opens(path):
    k.save(model := build_case("pca"), path)
    with np.load(path) as archive:
        members = dict(archive)
    np.savez_compressed(path, **members)
    np.testing.assert_array_equal(k.load(path).components_, model.components_)


# NumPy warns of some damaged headers as it parses them.
@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
def test_every_flipped_bit_in_an_array_header_is_detected(path, rng):
    # The member is longer than zipfile's read buffer, so its CRC is not verified with the header.
    k.save(k.GaussianRandomProjection(2).fit(rng.random((3, 4096))), path)
    content = path.read_bytes()
    start = content.index(b"\x93NUMPY", content.index(b"state.components_.npy"))
    for index, bit in np.ndindex(80, 8):
        damaged = bytearray(content)
        damaged[start + index] ^= 1 << bit
        path.write_bytes(damaged)
        assert_refused(path, "")


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_matrix, sparse.bsr_array])
def test_a_sparse_matrix_with_no_entries_has_its_offsets_validated(kind):
    validate_sparse_indices(matrix := kind((3, 3)))
    validate_sparse_indices(matrix.tocoo())
    matrix.indptr[1] = 2**30
    with pytest.raises(ValueError, match="indptr decreases"):
        validate_sparse_indices(matrix)
