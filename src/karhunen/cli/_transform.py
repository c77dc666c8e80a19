"""`karhunen transform`."""

from argparse import Namespace

from karhunen._backend import asarray
from karhunen._storage import load
from karhunen.cli._files import read_input
from karhunen.cli._outputs import RESULT_SUFFIXES, reserve_outputs, write_results


def run_transform(options: Namespace) -> list[str]:
    """Apply a saved model, write its scores or predictions, and return the summary."""
    with reserve_outputs(options, out=RESULT_SUFFIXES) as files:
        model = load(options.model, options.backend)
        name = type(model).__name__
        predicts = hasattr(model, "predict")
        if not (predicts or hasattr(model, "transform")):
            raise ValueError(f"{options.model} holds a {name}, which cannot take new rows.")
        features = [str(column) for column in getattr(model, "feature_names_in_", [])]
        if features and (options.columns or options.ignore):
            raise ValueError("The model names its own columns. Leave out --columns and --ignore.")
        data = read_input(options, features, allows_missing=name == "ProbabilisticPCA")
        if not features:
            data.rows.column_names = None
        results = asarray((model.predict if predicts else model.transform)(data.rows), "numpy")
        prefix = "prediction" if predicts else "component"
        results = results.reshape(len(results), -1)
        written = write_results(files["out"], results, prefix, data.passthrough, options.verbatim)
    return [*data.messages, f"Applied the {name} in {options.model}.", *written]
