"""Plain `nox` runs lint, types, tests and parity. `nox -l` lists the other sessions."""

import sys
from pathlib import Path

import nox
from packaging.requirements import Requirement

PROJECT = nox.project.load_toml("pyproject.toml")

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True

# Test workers fill the cores already, and BLAS threads on top of them only spin.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# Nothing is compiled when it is installed, so each import of Torch would take seconds without this.
CACHED_BYTECODE = {"PYTHONDONTWRITEBYTECODE": None}
WORKERS = ("-n", "auto", "--dist", "loadgroup")
EMULATED = "emulated-cupy:1"  # Not the current device, so work on the wrong one fails too.
DRY_RUN = ("benchmarks/gpu_report.py", "--backends", "torch", "emulated-cupy")
CONSTRAINTS = Path("constraints.txt").resolve()
SHARED = Path(f".nox/shared-{sys.implementation.cache_tag}").resolve()
PROGRAMS = SHARED / ("Scripts" if sys.platform == "win32" else "bin")


def run_uv(session: nox.Session, *arguments: str | Path) -> None:
    """Run uv from the shared environment, which is created on first use."""
    session.env.update(CACHED_BYTECODE)
    if not (PROGRAMS / "uv").exists():
        session.run_install(sys.executable, "-m", "venv", SHARED, external=True)
        pip = (PROGRAMS / "pip", "install", "--quiet", "--constraint", CONSTRAINTS)
        session.run_install(*pip, "uv", external=True)
    session.run_install(PROGRAMS / "uv", "--quiet", *arguments, external=True)


def install_shared(session: nox.Session, group: str) -> None:
    """Add the project and a dependency group to the environment that most sessions share."""
    pins = ("--constraints", CONSTRAINTS, "--build-constraints", CONSTRAINTS)
    run_uv(session, "pip", "install", "--python", SHARED, *pins, "-e", ".", "--group", group)


def install_for_checkout(session: nox.Session, *groups: str, unpinned: tuple[str, ...]) -> None:
    """Fill the session's own environment with groups that pin versions below the project's bounds.

    The project is imported from `src`. The lines of constraints.txt that start with a prefix in
    `unpinned` are ignored, because the groups determine those versions.
    """
    pins = Path(session.create_tmp()) / CONSTRAINTS.name
    lines = CONSTRAINTS.read_text().splitlines(keepends=True)
    pins.write_text("".join(line for line in lines if not line.startswith(unpinned)))
    requirements = [Requirement(line).name for line in PROJECT["project"]["dependencies"]]
    requirements += nox.project.dependency_groups(PROJECT, *groups)
    run_uv(
        session,
        "pip",
        "install",
        "--python",
        session.virtualenv.location,
        "--constraints",
        pins,
        *requirements,
    )
    session.env["PYTHONPATH"] = str(Path("src").resolve())


def run_pytest(session: nox.Session, *arguments: str, program: Path | str | None = None) -> None:
    command = (program or PROGRAMS / "pytest", "-q", *WORKERS, *arguments, *session.posargs)
    session.run(*command, env=ONE_THREAD)


@nox.session(python=False)
def lint(session: nox.Session) -> None:
    """Style, formatting and the layers."""
    install_shared(session, "lint")
    session.run(PROGRAMS / "ruff", "check")
    session.run(PROGRAMS / "ruff", "format", "--check")
    session.run(PROGRAMS / "lint-imports")


@nox.session(python=False)
def types(session: nox.Session) -> None:
    """Strict mypy on the source."""
    install_shared(session, "types")
    session.run(PROGRAMS / "mypy")


@nox.session(python=False)
def tests(session: nox.Session) -> None:
    """The tests that need one backend only."""
    install_shared(session, "test")
    run_pytest(session, "-m", "not parity")


@nox.session(python=False)
def parity(session: nox.Session) -> None:
    """The same tests on every backend and on emulated CuPy, or on `-- --backends numpy,cupy`."""
    install_shared(session, "test")
    run_pytest(session, "-m", "parity")
    chose_backends = any(argument.startswith("--backends") for argument in session.posargs)
    if not chose_backends and sys.platform != "darwin":  # The emulation reads CuPy's wheel.
        run_pytest(session, "-m", "parity", "--backends", EMULATED)


@nox.session(python=False, default=False)
def dry_run(session: nox.Session) -> None:
    """The GPU report at a small size, on Torch's CPU and on emulated CuPy."""
    install_shared(session, "test")
    session.run(PROGRAMS / "python", *DRY_RUN)


@nox.session(python="3.12", default=False)
def cuda_image(session: nox.Session) -> None:
    """The dry run and the Nyström parity tests, from the checkout, on the CUDA image's versions."""
    torch_requirements = ("cuda-toolkit", "nvidia-", "setuptools")
    unpinned = ("cupy-", "numpy==", "torch==", "triton==", *torch_requirements)
    install_for_checkout(session, "cuda-image", unpinned=unpinned)
    session.run("python", *DRY_RUN)
    files = ["tests/kernel_pca/test_nystrom.py", "tests/backend/test_fused_product.py"]
    run_pytest(session, "--backends", "numpy,torch", *files, program="pytest")


@nox.session(python=False, default=False)
def docs(session: nox.Session) -> None:
    """Build the manual into build/docs, with warnings as errors."""
    install_shared(session, "docs")
    options = ("--quiet", "--fail-on-warning", "--fresh-env")
    session.run(PROGRAMS / "sphinx-build", *options, "docs", "build/docs")


@nox.session(reuse_venv=False, default=False)
def wheel(session: nox.Session) -> None:
    """Build the wheel, install it with no extras, and run the command away from the checkout."""
    scratch = Path(session.create_tmp()).resolve()
    target = ("--python", session.virtualenv.location)
    run_uv(session, "build", "--wheel", *target, "--build-constraints", CONSTRAINTS, "-o", scratch)
    run_uv(session, "pip", "install", *target, "--constraints", CONSTRAINTS, *scratch.glob("*.whl"))
    session.chdir(scratch)
    session.run("karhunen", "embed", "--example", "digits", "--out", "scores.npy")
    typed = "import importlib.resources as r; assert (r.files('karhunen') / 'py.typed').is_file()"
    session.run("python", "-c", typed)


@nox.session(python="3.14", default=False)  # Several baselines have no wheel for Python 3.15.
def benchmarks(session: nox.Session) -> None:
    """The speed and memory targets. Run nothing else meanwhile."""
    install_for_checkout(session, "test", "benchmarks", unpinned=("numpy==",))
    unset = dict.fromkeys(("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"))  # They slow BLAS down.
    session.run("pytest", "benchmarks", *session.posargs, env=unset)


@nox.session(python=False, default=False)
def constraints(session: nox.Session) -> None:
    """Rewrite constraints.txt with the latest releases, for every platform and Python version."""
    # The override keeps the benchmarks' older NumPy out of the other environments.
    override = Path(".nox/override.txt")
    override.parent.mkdir(exist_ok=True)
    override.write_text("numpy")
    groups = [f"--group={name}" for name in PROJECT["dependency-groups"] if name != "cuda-image"]
    options = ("--universal", "--upgrade", "--no-header", "--no-annotate", "--overrides", override)
    target = ("--python", SHARED, "--python-version", Path(".python-version").read_text().strip())
    run_uv(
        session, "pip", "compile", "pyproject.toml", *groups, *options, *target, "-o", CONSTRAINTS
    )
