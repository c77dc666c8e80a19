from functools import partial

import pytest

from karhunen import KernelPCA, NystromKernelPCA
from karhunen.kernel_pca import _landmark_search, _nystrom


@pytest.fixture(params=["exact", "nystrom"])
def estimator(request):
    """Either class."""
    return KernelPCA if request.param == "exact" else partial(NystromKernelPCA, random_state=0)


@pytest.fixture
def exact_estimator(estimator, monkeypatch):
    """Either class, with Nyström's search falling back to the exact method at once."""
    for module in (_landmark_search, _nystrom):
        monkeypatch.setattr(module, "choose_first_count", lambda rows, k: len(rows))
    return estimator
