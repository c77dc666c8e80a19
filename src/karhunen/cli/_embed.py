"""`karhunen embed`, and the summary that it prints of the fitted model."""

import time
from argparse import Namespace
from typing import Any

import karhunen
from karhunen._backend import asarray
from karhunen._files import wrap_write_errors
from karhunen._tables import format_table
from karhunen.cli._arguments import METHODS, MODEL_OPTIONS, get_explicit_options
from karhunen.cli._files import read_input
from karhunen.cli._outputs import (
    IMAGE_SUFFIXES,
    RESULT_SUFFIXES,
    format_shape,
    reserve_outputs,
    write_results,
)

_MAX_SUMMARY_ROWS = 10
_LARGE_ERROR = 0.05
# The attributes that can make a column of the table, each with its heading and number format.
_SUMMARY_COLUMNS = {
    "explained_variance_": ("variance", ".4g"),
    "explained_variance_ratio_": ("share", ".1%"),
    "eigenvalue_error_": ("error", ".1e"),
}


def run_embed(options: Namespace) -> list[str]:
    """Fit the model, write the outputs, and return the summary."""
    model = _create_model(options)
    if options.include_rows and not options.save_model:
        raise ValueError("--include-rows requires --save-model.")
    with reserve_outputs(options, save_model=(".npz",)) as model_files:
        lines = _fit_and_write(model, options)  # These outputs stay if saving the model fails.
        if options.save_model:
            keywords: dict[str, Any] = {"include_rows": True} if options.include_rows else {}
            try:
                with wrap_write_errors(options.save_model):
                    karhunen.save(model, model_files["save_model"].temporary_path, **keywords)
            except ValueError as error:
                cause = str(error).replace("include_rows=True", "--include-rows")
                written = "".join(f" Wrote {path}." for path in (options.out, options.plot) if path)
                raise ValueError(f"{options.save_model} was not saved. {cause}{written}") from None
    return lines + [f"Wrote {path}." for path in (options.plot, options.save_model) if path]


def _fit_and_write(model: Any, options: Namespace) -> list[str]:
    """Fit the model, write --out and --plot, and return lines for the summary."""
    with reserve_outputs(options, out=RESULT_SUFFIXES, plot=IMAGE_SUFFIXES) as files:
        data = read_input(options, allows_missing=options.method == "ppca")
        start_time = time.perf_counter()
        scores = asarray(model.fit_transform(data.rows), "numpy")
        lines = [*data.messages, *_describe_model(model, time.perf_counter() - start_time)]
        if options.out:
            lines += write_results(
                files["out"], scores, "component", data.passthrough, options.verbatim
            )
        else:
            shape = format_shape(scores)
            lines.append(f"Add --out SCORES.npy or SCORES.csv to save the scores ({shape}).")
        if options.plot:
            figure = karhunen.plot.embedding(scores, color=data.color, legend_title=options.color)
            files["plot"].write_figure(figure)
    return lines


def _create_model(options: Namespace) -> Any:
    """Create the unfitted estimator that the options describe."""
    model = getattr(karhunen, METHODS[options.method])(n_components=options.n_components)
    accepted = model.get_params()
    settings = get_explicit_options(options, MODEL_OPTIONS)
    if unused := [f"--{name.replace('_', '-')}" for name in settings if name not in accepted]:
        raise ValueError(f"{' and '.join(unused)} cannot be used with --method {options.method}.")
    if "random_state" in accepted:
        settings["random_state"] = options.seed
    return model.set_params(**settings)


def _describe_model(model: Any, seconds: float) -> list[str]:
    """Return the lines of the summary: the settings, a table of the components, and warnings."""
    lines = [f"{_format_settings(model)}: {seconds:.2f} s", ""]
    styles = {name: style for name, style in _SUMMARY_COLUMNS.items() if hasattr(model, name)}
    if not styles and hasattr(model, "eigenvalues_"):
        styles = {"eigenvalues_": ("eigenvalue", ".4g")}
    columns = {name: asarray(getattr(model, name), "numpy") for name in styles}
    if columns:
        k = model.n_components_
        cells = {"component": [*map(str, range(1, min(k, _MAX_SUMMARY_ROWS) + 1)), f"all {k}"]}
        for name, (heading, style) in styles.items():
            total = "" if name == "eigenvalue_error_" else format(columns[name].sum(), style)
            cells[heading] = [*(format(x, style) for x in columns[name][:_MAX_SUMMARY_ROWS]), total]
        lines += [*format_table(cells), ""]
        if not next(iter(columns.values())).any():
            lines.append("No component has any variance: the method cannot tell the rows apart.")
    errors = columns.get("eigenvalue_error_")
    # Skip n_landmarks="auto", because that fit itself warns when it misses max_error.
    if errors is not None and model.n_landmarks != "auto" and errors.max() > _LARGE_ERROR:
        lines.append("The error is large. Set --max-error instead of --n-landmarks.")
    if (negative := getattr(model, "negative_eigenvalue_", 0)) < 0:
        is_kernel = hasattr(model, "kernel")
        cause = "kernel is indefinite" if is_kernel else "distances are not Euclidean"
        lines.append(f"The {cause}: the most negative eigenvalue is {negative:.4g}.")
    return lines


def _format_settings(model: Any) -> str:
    parts = [type(model).__name__]
    if hasattr(model, "n_landmarks_"):
        parts.append(f"{model.n_landmarks_:,} landmarks")
    elif getattr(model, "landmark_indices_", None) is not None:
        parts.append(f"{len(model.landmark_indices_):,} landmarks")
    parts += [f"{getattr(model, key)} {key}" for key in ("kernel", "metric") if hasattr(model, key)]
    for name, label in (("gamma_", "gamma"), ("kl_divergence_", "KL divergence")):
        if (value := getattr(model, name, None)) is not None:
            parts.append(f"{label} {value:.4g}")
    return ", ".join(parts)
