import pytest

from karhunen import NystromKernelPCA, config_context
from karhunen._execution import executor


@pytest.mark.parametrize(
    ("setting", "terminal", "long", "shown"),
    [
        (None, True, True, True),
        (None, True, False, False),
        (None, False, True, False),
        (False, True, True, False),
        (True, False, False, True),
    ],
)
def test_progress(rng, capsys, monkeypatch, setting, terminal, long, shown):
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    monkeypatch.setattr(executor, "_DISPLAY_DELAY_SECONDS", 0 if long else 1e6)
    with config_context(progress=setting):
        NystromKernelPCA(3, n_landmarks=30, random_state=0).fit(rng.random((400, 3)))
    assert ("NystromKernelPCA.fit" in capsys.readouterr().err) == shown
