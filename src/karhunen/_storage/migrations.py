"""Migrations of a file's JSON description from each earlier format to the next.

Arrays keep their member names. No class is imported, so that a change to the code cannot change
how an old file is interpreted.
"""

import math
from typing import Any

type Record = dict[str, Any]

# Format 1 recorded the classes and attributes of its release. These are their saved names.
_PART_NAMES = {
    "Angular": "angular",
    "BrayCurtis": "braycurtis",
    "Cosine": "cosine",
    "Curve": "curve",
    "DotProduct": "dot-product",
    "Euclidean": "euclidean",
    "Expansion": "expansion",
    "Gaussian": "rbf",
    "GivenMetric": "given-metric",
    "HalfSquares": "half-squares",
    "LatentGaussian": "gaussian",
    "Linear": "linear",
    "Minkowski": "minkowski",
    "Path": "path",
    "Polynomial": "polynomial",
    "Precomputed": "precomputed",
    "Radial": "radial",
    "Root": "summary",
    "Sigmoid": "sigmoid",
    "Subspace": "subspace",
}
_RESULT_CLASSES = ("PhaseTransition", "RankSelection", "SpikedDraws")
_FIELD_NAMES = {
    "_chosen": "chosen",
    "_columns": "column_names",
    "_discrepancy": "discrepancy",
    "_examples": "preimage_rows",
    "_expansion": "expansion",
    "_is_flat": "is_flat",
    "_model": "gaussian",
    "_origin": "origin",
    "_path": "path",
    "_preimage": "preimage",
    "_root": "summary",
    "_sklearn_output_config": "output_config",
    "_subspace": "subspace",
    "_training_errors": "training_errors",
    "_turn": "score_rotation",
}
_FORMAT_1_DROPPED_FIELDS = ("backend", "_backend", "_coefficients")

# The parameters and fitted fields that each format added, by class, with their values for older
# files. Format 1 had only ridge pre-images, and predicted in the precision of the input.
_FORMAT_2_PARAMETERS: dict[str, Record] = {
    "KernelPCA": {"nu": 1.5, "preimage": "ridge"},
    "NystromKernelPCA": {"nu": 1.5, "preimage": "ridge", "max_error": 0.01},
    "PCA": {"constant_columns": "raise"},
}
_FORMAT_2_FIELDS: dict[str, Record] = {
    "KernelPCA": {"feature_mean": None, "training_errors": None},
    "NystromKernelPCA": {"feature_mean": None, "training_errors": None},
    "path": {"dtype": {"dtype": "float32"}},  # The minimum precision of a prediction.
    "RankSelection": {"is_rescaled": False, "caveat": None},
    "SpikedDraws": {"left_overlaps": None, "model": None},
    "PhaseTransition": {"left_overlaps": None, "left_overlap": None, "estimator": None},
}
_FORMAT_3_KERNEL_FIELDS: Record = {"residual_spectrum": None, "kernel_path_": "plain"}
_FORMAT_3_FIELDS: dict[str, Record] = {
    "KernelPCA": _FORMAT_3_KERNEL_FIELDS,
    # Any rows are in the file already, so saving it again discloses no more.
    "NystromKernelPCA": _FORMAT_3_KERNEL_FIELDS | {"holds_training_rows": False},
    "PCA": {"residual_spectrum": None},
    "PhaseDiagram": {"settings": None},
    "PhaseTransition": {"settings": None},
    "SpikedDraws": {"settings": None},
}


def migrate_format_2(record: Record) -> Record:
    """Convert a format-2 record to format 3 in place, and return it."""
    for value in record["state"].values():
        if isinstance(value, dict) and "class" in value:
            migrate_format_2(value)
    if record.get("fitted", True):  # Only an estimator's record has this key.
        record["state"].update(_FORMAT_3_FIELDS.get(record["class"], {}))
    return record


def migrate_format_1(description: dict[str, Any]) -> Record:
    """Return the format-2 record of the model or result in a format-1 description."""
    old = description["content"]["object"]
    if old["class"] in _RESULT_CLASSES:
        return _convert_dataclass(old)
    record = {
        "class": old["class"],
        "parameters": _convert_values(old["arguments"])
        | _FORMAT_2_PARAMETERS.get(old["class"], {}),
        "fitted": any(name.endswith("_") for name in old["state"]),
        "state": _convert_state(old["state"]),
    }
    return _add_format_2_fields(record)


def _add_format_2_fields(record: Record) -> Record:
    """Add the fitted fields that format 2 has for this class, and format 1 lacked."""
    if not record.get("fitted", True):
        return record
    state = record["state"]
    state.update(_FORMAT_2_FIELDS.get(record["class"], {}))
    match record["class"]:
        case "NystromKernelPCA":  # The residual is an upper bound on an eigenvalue's error.
            state["eigenvalue_error_"] = state["approximation_error_"]
        case "PLSRegression":
            state["x_scale"], state["y_scale"] = state.pop("_scales")["tuple"]
        case "Isomap":
            names = ("metric", "training_rows", "neighbour_count")
            state.update(zip(names, state.pop("_search")["tuple"], strict=True))
        case "PhaseTransition":
            n, d, threshold = (state.pop(name) for name in ("n_samples", "n_features", "threshold"))
            # Format 1 had one model. Its threshold was √(d/n), or √(d/(n − 1)) if it was centred.
            model = {
                "name": "covariance",
                "n_samples": n,
                "n_features": d,
                "center": bool(threshold > math.sqrt(d / n)),
                "beta": 1,
                "noise_variances": None,
                "has_limits": True,
            }
            state["model"] = {"class": "spiked-model", "state": model}
    return record


def _convert_dataclass(old: dict[str, Any]) -> Record:
    name = _PART_NAMES.get(old["class"], old["class"])
    return _add_format_2_fields({"class": name, "state": _convert_state(old["arguments"])})


def _convert_state(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        _FIELD_NAMES.get(name, name): _convert_value(value)
        for name, value in attributes.items()
        if name not in _FORMAT_1_DROPPED_FIELDS
    }


def _convert_values(items: dict[str, Any]) -> dict[str, Any]:
    return {name: _convert_value(item) for name, item in items.items()}


def _convert_value(old: Any) -> Any:
    match old:
        case list():
            return [_convert_value(item) for item in old]
        case {"tuple": items}:
            return {"tuple": _convert_value(items)}
        case {"dict": items}:
            return {"dict": _convert_values(items)}
        case {"rows": [values, {"dtype": dtype}]}:
            return {"rows": {"values": _convert_value(values), "dtype": dtype}}
        case {"csr": [{"tuple": [data, indices, indptr]}, {"tuple": shape}]}:
            return {"csr": {"data": data, "indices": indices, "indptr": indptr, "shape": shape}}
        case {"object": {"class": name} as part} if name in _PART_NAMES:
            return _convert_dataclass(part)
        case {"object": {"class": name, "arguments": arguments}}:
            return {"splitter": {"class": name, "parameters": _convert_values(arguments)}}
    return old
