"""The function that a GPU compiles, under Torch's real tracer. No code is generated."""

from functools import partial

import numpy as np
import torch
from scipy.spatial.distance import cdist

from karhunen._backend import Backend, get_backend_by_name, torch_backend


def test_each_group_of_features_is_one_graph_for_all_sizes_of_tile(monkeypatch, rng):
    graphs = []

    def record(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record))
    compiled = torch_backend._compile_function.__wrapped__  # Its cache must not keep these.
    monkeypatch.setattr(
        torch_backend.TorchBackend, "fuse_elementwise", lambda _, function: compiled(function)
    )
    backend = get_backend_by_name("torch")
    for n in (40, 57):
        a, b = rng.random((n, 19)), rng.random((23, 19))
        actual = Backend.compute_distances(backend, backend.asarray(a), backend.asarray(b), 1)
        np.testing.assert_allclose(actual, cdist(a, b, "cityblock"), rtol=1e-13)
    assert len(graphs) == 2  # For 16 features, and for the other 3.
