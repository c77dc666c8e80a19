"""What all the estimators inherit."""

import inspect

import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline

import karhunen
from karhunen import PCA, Ridge
from karhunen._estimator import Estimator


@pytest.mark.parametrize(
    ("model", "method"),
    [(PCA(2), "transform"), (Ridge(), "predict"), (make_pipeline(PCA(2)), "transform")],
)
def test_the_warning_about_names_points_at_the_users_line(rng, model, method):
    frame = pd.DataFrame(rng.random((20, 3)), columns=list("abc"))
    model.fit(frame, frame["a"])
    with pytest.warns(UserWarning, match="feature names") as caught:
        getattr(model, method)(frame.to_numpy())
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "name", [n for n in karhunen.__all__ if hasattr(getattr(karhunen, n), "fit")]
)
def test_every_public_method_and_property_is_decorated(name):
    """An undecorated one would run on the current device instead of the model's."""
    classes = getattr(karhunen, name).__mro__
    for cls in classes[: classes.index(Estimator)]:
        for key, member in vars(cls).items():
            function = getattr(member, "fget", member)
            if inspect.isfunction(function) and key[0] != "_" and "karhunen" in cls.__module__:
                assert hasattr(function, "__wrapped__"), f"{cls.__name__}.{key}"
