"""The argument parser.

An option of `karhunen bench` or of an estimator is None unless given, which keeps the default.
"""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

# The options that say what to time and for how long, by their names in `bench.run`.
RUN_OPTIONS = (
    *("workloads", "backends", "dtype", "shape", "rows", "scale", "n_sizes"),
    *("k", "n_landmarks", "landmarks", "max_error", "kernel", "gamma"),
    *("n", "d", "strength", "noise"),
    *("peers", "rounds", "precision", "max_seconds", "label"),
)


METHODS = {
    "nystrom": "NystromKernelPCA",
    "kernel-pca": "KernelPCA",
    "pca": "PCA",
    "ppca": "ProbabilisticPCA",
    "factor": "FactorAnalysis",
    "mds": "ClassicalMDS",
    "isomap": "Isomap",
    "tsne": "TSNE",
    "gaussian-projection": "GaussianRandomProjection",
    "sparse-projection": "SparseRandomProjection",
    "fourier": "RandomFourierFeatures",
}
INPUT_FORMATS = ".csv, .tsv, .parquet, .npy, sparse .npz, .h5, .nc, .zarr or .h5ad"


def _parse_shape(text: str) -> list[int]:
    return [int(length) for length in text.lower().split("x")]


def _parse_gamma(text: str) -> float | str:
    return text if text == "median" else float(text)


def _parse_character(text: str) -> str:
    """Parse --separator. The escape sequence for a tab is accepted, since a tab is hard to type."""
    text = text.replace(r"\t", "\t")
    if len(text) != 1 or text in '"\r\n':
        raise ValueError
    return text


def _parse_count(text: str) -> int:
    if (number := int(text)) not in range(sys.maxsize):
        raise ValueError
    return number


def _parse_encoding(text: str) -> str:
    try:
        "a".encode(text)
    except LookupError:
        raise ValueError from None
    return text


def _parse_size(text: str) -> int:
    from karhunen._arguments import check_bytes

    return check_bytes("--memory-budget", text)


# The options that set an estimator's parameter of the same name, with their argparse settings.
# An option that is not given leaves the estimator's default.
MODEL_OPTIONS: dict[str, dict[str, Any]] = {
    "max_error": {"type": float, "metavar": "E", "help": "nystrom: per eigenvalue; default: 0.01"},
    "n_landmarks": {"type": int, "metavar": "M", "help": "mds, isomap; nystrom, for a fixed count"},
    "landmarks": {"choices": ["auto", "kmeans", "uniform", "rpcholesky"], "help": "nystrom"},
    "kernel": {"help": "rbf (default), laplacian, matern, chi2, tanimoto, poly, linear, ..."},
    "gamma": {"type": _parse_gamma, "help": "a number, or median (the default)"},
    "degree": {"type": float, "help": "of the polynomial kernel; default: 3"},
    "coef0": {"type": float, "help": "of the polynomial and sigmoid kernels; default: 1"},
    "nu": {"type": float, "help": "of the Matérn kernel: 0.5, 1.5 (default) or 2.5"},
    "standardize": {"action": "store_const", "const": True, "help": "pca: scale the columns"},
    "constant_columns": {"choices": ["raise", "ignore"], "help": "pca, with --standardize"},
    "whiten": {"action": "store_const", "const": True, "help": "pca: scale the scores"},
    "rotation": {"choices": ["varimax", "quartimax", "promax"], "help": "factor"},
    "metric": {"help": "mds, isomap, tsne: euclidean (default), cityblock, precomputed, ..."},
    "n_neighbors": {"type": int, "metavar": "N", "help": "isomap; default: 5"},
    "disconnected": {"choices": ["raise", "bridge"], "help": "isomap; default: raise"},
    "perplexity": {"type": float, "help": "tsne; default: 30"},
    "max_iter": {"type": int, "metavar": "N", "help": "the maximum number of steps or passes"},
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # Remove the prefix, because argparse reports a bad value by its type function's name.
        message = message.replace("invalid _parse_", "invalid ")
        self.exit(2, f"karhunen: error: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    """Build the parser for `karhunen` and its subcommands."""
    root = _Parser(prog="karhunen", description="PCA and its family on NumPy, Torch and CuPy.")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_options, summary in (
        ("embed", _add_embed_options, "Embed the rows of a matrix or a table."),
        ("transform", _add_transform_options, "Apply a saved model to new rows."),
        ("rank", _add_rank_options, "Say how many principal components are signal."),
        ("phase", _add_phase_options, "Simulate the phase transition of one spike in noise."),
        ("bench", _add_bench_options, "Time the methods on each backend, against their peers."),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        add_options(command)
        option = command.add_argument
        option(
            "--memory-budget", type=_parse_size, metavar="SIZE", help="scratch memory, such as 4G"
        )
        if name != "bench":
            option("--backend", default="numpy", help="numpy (default), torch[:cuda[:N]], cupy[:N]")
            option("--seed", type=int, default=0, help="default: 0")
    return root


def get_explicit_options(options: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Return the options among `names` that were given on the command line."""
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _add_embed_options(embed: argparse.ArgumentParser) -> None:
    _add_data_options(embed)
    option = embed.add_argument
    methods = f"{', '.join(METHODS)}; default: nystrom"
    option("--method", choices=METHODS, default="nystrom", metavar="METHOD", help=methods)
    option("-k", "--n-components", type=int, default=2, metavar="K", help="default: 2")
    _add_output_options(embed, required=False)
    option("--plot", type=Path, metavar="FILE", help="draw the scores: .png, .pdf or .svg")
    color = "colour the plot by it; by default it is then not a feature"
    option("--color", metavar="COLUMN", help=color)
    option("--save-model", type=Path, metavar="MODEL.npz", help="for karhunen transform")
    option("--include-rows", action="store_true", help="save a model that holds most training rows")
    group = embed.add_argument_group("options of the methods")
    for name, settings in MODEL_OPTIONS.items():
        short = ["-m"] if name == "n_landmarks" else []
        group.add_argument(*short, f"--{name.replace('_', '-')}", **settings)


def _add_transform_options(transform: argparse.ArgumentParser) -> None:
    transform.add_argument("model", type=Path, metavar="MODEL", help="from embed --save-model")
    _add_data_options(transform)
    _add_output_options(transform, required=True)


def _add_rank_options(rank: argparse.ArgumentParser) -> None:
    _add_data_options(rank)
    rules = "parallel, marchenko-pastur, tracy-widom, gavish-donoho, mle, cv, elbow"
    rank.add_argument("--method", default="sign-flip", help=f"sign-flip (default), {rules}")
    rank.add_argument("--level", type=float, default=0.05, help="false-alarm rate; default: 0.05")
    rank.add_argument("--standardize", action="store_true", help="scale the columns first")


def _add_data_options(command: argparse.ArgumentParser, *, required: bool = True) -> None:
    source = command.add_mutually_exclusive_group(required=required)
    data_help = f"{INPUT_FORMATS}; one sample a row"
    source.add_argument("data", nargs="?", type=Path, metavar="DATA", help=data_help)
    source.add_argument("--example", choices=["digits"], help="use built-in data")
    precision = "default: float32"
    if required:
        precision += " for a matrix that it holds exactly, else float64"
    command.add_argument("--dtype", choices=["float32", "float64"], help=precision)
    dataset_help = "in HDF5, Zarr or AnnData, such as layers/counts; default: X, or the only matrix"
    command.add_argument("--dataset", metavar="PATH", help=dataset_help)
    table = command.add_argument_group("reading a table")
    choice = table.add_mutually_exclusive_group().add_argument
    choice("--columns", nargs="+", metavar="NAME", help="the features; default: numeric columns")
    choice("--ignore", nargs="+", default=[], metavar="NAME", help="columns that are not features")
    option = table.add_argument
    option("--keep", nargs="+", default=[], metavar="NAME", help="features that look like ids")
    option("--decimal-comma", action="store_true", help="1,5 means one and a half")
    option("--separator", type=_parse_character, metavar="CHARACTER", help="default: detected")
    option(
        "--skip-rows",
        type=_parse_count,
        metavar="N",
        help="lines above the table; default: detected",
    )
    option("--header", action=argparse.BooleanOptionalAction, help="default: detected")
    option(
        "--encoding", type=_parse_encoding, default="utf-8", help="such as cp1252; default: utf-8"
    )


def _add_output_options(command: argparse.ArgumentParser, *, required: bool) -> None:
    formats = "where to write the results: .npy, .csv, .tsv or .parquet"
    command.add_argument("-o", "--out", type=Path, required=required, metavar="FILE", help=formats)
    verbatim = "do not mark text that a spreadsheet would run as a formula"
    command.add_argument("--verbatim", action="store_true", help=verbatim)


def _add_phase_options(phase: argparse.ArgumentParser) -> None:
    option = phase.add_argument
    option("--n", type=int, required=True, help="samples, or the size of a Wigner matrix")
    option("--d", type=int, help="features")
    models = "covariance (default), signal or wigner"
    option("--model", dest="model_name", metavar="MODEL", default="covariance", help=models)
    option("--beta", type=int, default=1, help="1 (default) for real entries, 2 for complex")
    levels = "the noise's variances, each for an equal fraction of the features; default: 1"
    option("--noise-variances", type=float, nargs="+", metavar="V", help=levels)
    option("--diagram", action="store_true", help="vary d/n too, and draw a heat map")
    ratios = "the diagram's values of d/n; default: 30 up to 2"
    option("--ratios", type=float, nargs="+", metavar="R", help=ratios)
    default = "default: 25 from 0 to four times the threshold, or 30 for a diagram"
    option("--strengths", type=float, nargs="+", metavar="S", help=default)
    option("--trials", type=int, default=1000, help="for each strength; default: 1000")
    option("--noise", default="gaussian", help="gaussian (default), rademacher, uniform, student-t")
    option("--df", type=float, default=5, help="degrees of freedom of student-t; default: 5")
    option("--center", action="store_true", help="subtract the sample mean")
    option("--level", type=float, default=0.05, help="false-alarm rate of the power; default: 0.05")
    option("--plot", type=Path, metavar="FILE", help="write the plot: .png, .pdf or .svg")
    option("-o", "--out", type=Path, metavar="TABLE.csv", help="write the whole table")


def _add_bench_options(bench: argparse.ArgumentParser) -> None:
    _add_data_options(bench, required=False)
    bench.set_defaults(backend="numpy")

    option = bench.add_argument_group("the job").add_argument
    names = "estimators, linalg functions, simulate_spiked; default: all that take the settings"
    option("--workloads", nargs="+", metavar="NAME", help=names)
    option("--backends", nargs="+", metavar="NAME", help="default: all that are present")
    shapes = "of the built-in data at its largest, as 100000x64, or 200x300x100 for a stack"
    option("--shape", type=_parse_shape, metavar="NxD", help=shapes)
    option("--rows", type=int, nargs="+", metavar="N", help="every size: rows, trials or matrices")
    option("--scale", type=float, help="multiplies the largest size; default: 1")
    sizes = "how many sizes to time, each a quarter of the last; default: 5"
    option("--sizes", dest="n_sizes", type=int, metavar="COUNT", help=sizes)
    option("-k", "--n-components", dest="k", type=int, help="default: 10 for most workloads")
    option("-m", "--n-landmarks", type=int, metavar="M", help="Nystrom; default: 500")
    rules = "Nystrom: auto, kmeans, rpcholesky or uniform; default: uniform, or auto to an error"
    option("--landmarks", metavar="RULE", help=rules)
    option("--max-error", type=float, metavar="E", help="Nystrom and its peers, instead of -m")
    option("--kernel", help="rbf (default), laplacian, matern, chi2, tanimoto, poly, linear, ...")
    option("--gamma", type=float, help="default: the median rule")
    option("--n", type=int, help="samples in a simulated trial; default: 300")
    option("--d", type=int, help="features in a simulated trial; default: 100")
    option("--strength", type=float, help="of the simulated spike; default: 1")
    option("--noise", help="of the simulation: gaussian (default) or rademacher")

    option = bench.add_argument_group("the timing").add_argument
    option("--peers", action=argparse.BooleanOptionalAction, help="time the peers; default: yes")
    option("--precision", type=float, metavar="P", help="stop at +/- this fraction; default: 0.05")
    seconds = "stop the rounds after this long; default: 15, plus 5 for each workload"
    option("--max-seconds", type=float, metavar="S", help=seconds)
    option("--rounds", type=int, help="exactly this many, instead of those two rules")

    option = bench.add_argument_group("the reports").add_argument
    option("-o", "--out", type=Path, metavar="FILE.json", help="write every measurement")
    tables = "write the table, or with --compare the ratios: .md or .csv"
    option("--table", type=Path, metavar="FILE", help=tables)
    option("--plot", type=Path, metavar="FILE", help="draw time against size: .png, .pdf or .svg")
    option("--label", help="the run's name in a merged report; default: the GPU's or the CPU's")
    saved = "time nothing: read these reports, and merge them"
    option("--load", type=Path, nargs="+", metavar="FILE.json", help=saved)
    repeat = "repeat that report's job and compare; the exit status is 3 if it got slower"
    option("--compare", type=Path, metavar="OLD.json", help=repeat)
    option("--tolerance", type=float, metavar="T", help="the slowdown to accept; default: 0.1")
