"""`karhunen phase`."""

import time
from argparse import Namespace

import numpy as np

from karhunen.cli._outputs import IMAGE_SUFFIXES, reserve_outputs
from karhunen.rmt import PhaseDiagram, PhaseTransition, phase_diagram, phase_transition

_SIMULATION_OPTIONS = ("beta", "center", "noise", "df", "backend")


def run_phase(options: Namespace) -> list[str]:
    """Simulate, write the plot and the table, and return the summary."""
    with reserve_outputs(options, plot=IMAGE_SUFFIXES, out=(".csv",)) as files:
        start_time = time.perf_counter()
        result = _run_simulation(options)
        seconds = time.perf_counter() - start_time
        if options.plot:
            files["plot"].write_figure(result.plot())
        if options.out:
            columns = result.table()
            rows = np.column_stack([*columns.values()])
            with files["out"].open() as file:
                np.savetxt(file, rows, "%.10g", ",", header=",".join(columns), comments="")
    written = "".join(f" Wrote {path}." for path in (options.plot, options.out) if path)
    return [str(result), "", f"Simulated in {seconds:.2f} s on {options.backend}.{written}"]


def _run_simulation(options: Namespace) -> PhaseTransition | PhaseDiagram:
    shared = {name: getattr(options, name) for name in _SIMULATION_OPTIONS}
    shared |= {"model": options.model_name, "random_state": options.seed}
    if options.diagram or options.ratios:
        if options.d is not None or options.noise_variances:
            raise ValueError(
                "A diagram varies the number of features, so it takes neither --d nor "
                "--noise-variances. Choose them with --ratios."
            )
        return phase_diagram(options.n, options.ratios, options.strengths, options.trials, **shared)
    if options.d is None and options.model_name != "wigner":
        raise ValueError("Give --d, the number of features, or --diagram.")
    variances = options.noise_variances
    if variances and options.d:  # Each level applies to an equal fraction of the features.
        if 0 < options.d < len(variances):
            raise ValueError(
                f"--noise-variances has {len(variances)} levels, and --d is only {options.d}. Give "
                "at most one level for each feature."
            )
        variances = np.array(variances)[np.arange(options.d) * len(variances) // options.d]
    shared |= {"noise_variances": variances, "level": options.level}
    return phase_transition(options.n, options.d, options.strengths, options.trials, **shared)
